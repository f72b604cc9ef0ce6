"""SQL that runs on this host gives what Spark gives, or is refused.

spark_answers.jsonl holds what Spark 4.3.0 (ANSI mode, UTC) returned for each body, made a SQL
function of PARAMETERS and called on ARGUMENTS with the statement that a warehouse would get.
"""

import json
import re
from decimal import Decimal
from pathlib import Path

import duckdb
import pytest
from pydantic_core import to_json

from podwall.base.errors import ContractError
from podwall.integrations.unity import child
from podwall.integrations.unity.signatures import FunctionDefinition
from podwall.integrations.unity.sqltypes import sql_type
from podwall.integrations.unity.translation import query_of

pytestmark = pytest.mark.servers  # a database for each case

PARAMETERS = {"a": "INT", "b": "INT", "d": "DOUBLE", "m": "DECIMAL(10,2)", "s": "STRING"}
PARAMETERS |= {"day": "DATE", "ts": "TIMESTAMP", "xs": "ARRAY<INT>", "n": "INT"}
ARGUMENTS = {"a": -7, "b": 2, "d": 2.5, "m": "10.75", "s": "Hello World", "day": "2024-01-31"}
ARGUMENTS |= {"ts": "2024-03-10T23:30:00.123456Z", "xs": [3, 1, 2], "n": None}
REFUSED = re.compile(
    r"pmod|RLIKE|regexp|\[0\]|initcap|element_at|array_contains|months_between|week|date_format"
    r"|timestampdiff|\^"
)
LINES = Path(__file__).with_name("spark_answers.jsonl").read_text().splitlines()


def answer(body, returns):
    parameters = {name: sql_type(text) for name, text in PARAMETERS.items()}
    function = FunctionDefinition(
        ["f"], "SQL", body, parameters, frozenset(), sql_type(returns), False
    )
    text = child._sql(query_of(function), [to_json(function.arguments(ARGUMENTS)).decode()])
    return json.loads(function.result_of(json.loads(text, parse_float=Decimal)["value"]))


@pytest.mark.parametrize("spark", [*map(json.loads, LINES)], ids=lambda case: case["body"][:40])
def test_a_body_gives_sparks_answer_or_is_refused(spark):
    if REFUSED.search(spark["body"]):
        with pytest.raises(ContractError, match="needs warehouse="):
            answer(spark["body"], spark["returns"])
    elif "error" in spark:
        with pytest.raises(duckdb.Error, match=r"DIVIDE_BY_ZERO|Overflow|Could not convert"):
            answer(spark["body"], spark["returns"])
    else:
        assert answer(spark["body"], spark["returns"]) == spark["value"]
