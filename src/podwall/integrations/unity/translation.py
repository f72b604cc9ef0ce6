"""A SQL function's body as a query for DuckDB.

SQLGlot translates nearly anything, but some of it silently changes meaning: `xs[0]` becomes NULL,
and `weekday` is off by one. So only what was compared with Spark's answers is let through.
"""

import sqlglot
from sqlglot import exp
from sqlglot.errors import ErrorLevel, SqlglotError

from podwall.base.errors import ContractError
from podwall.integrations.unity.signatures import FunctionDefinition, quoted
from podwall.integrations.unity.sqltypes import DIALECT

_ENGINE = "duckdb"
_VERIFIED = frozenset((
    exp.Alias, exp.Boolean, exp.Column, exp.DataType, exp.DataTypeParam, exp.Dot, exp.Identifier,
    exp.Literal, exp.Null, exp.Paren, exp.Var, exp.Cast, exp.TryCast,
    exp.CTE, exp.From, exp.Select, exp.Subquery, exp.Table, exp.TableAlias, exp.Tuple, exp.Values,
    exp.Where, exp.With, exp.Sum,
    exp.And, exp.Or, exp.Not, exp.Is, exp.In, exp.Between, exp.EQ, exp.NEQ, exp.NullSafeEQ,
    exp.GT, exp.GTE, exp.LT, exp.LTE, exp.Case, exp.If, exp.Coalesce, exp.Nullif,
    exp.Add, exp.Sub, exp.Mul, exp.Div, exp.IntDiv, exp.Mod, exp.Neg, exp.SafeDivide, exp.Abs,
    exp.Sign, exp.Round, exp.Floor, exp.Ceil, exp.Pow, exp.Sqrt, exp.Exp, exp.Ln, exp.Log,
    exp.Greatest, exp.Least,
    exp.Concat, exp.ConcatWs, exp.DPipe, exp.Substring, exp.StrPosition, exp.Like, exp.Lower,
    exp.Upper, exp.Trim, exp.Length, exp.Replace, exp.Contains, exp.StartsWith, exp.EndsWith,
    exp.Array, exp.ArraySize, exp.ArrayMin, exp.ArrayMax, exp.Transform, exp.Reduce, exp.Lambda,
    exp.Struct, exp.PropertyEQ,
    exp.DateDiff, exp.TsOrDsAdd, exp.TsOrDsToDate, exp.AddMonths, exp.Interval, exp.Year,
    exp.Month, exp.Day, exp.Hour,
))  # fmt: skip
_INTEGERS = ("tinyint", "smallint", "int", "bigint")
# DuckDB would go on with infinity or NULL, where Databricks stops.
_NOT_ZERO = "CASE WHEN (x) = 0 THEN error('DIVIDE_BY_ZERO') ELSE x END"
# DuckDB rounds on the way to an integer, where Databricks drops the fraction.
_TRUNCATED = """
    CASE WHEN typeof(x) IN ('FLOAT', 'DOUBLE') THEN CAST(trunc(CAST(x AS DOUBLE)) AS HUGEINT)
    WHEN typeof(x) LIKE 'DECIMAL%' THEN CAST(trunc(CAST(x AS DECIMAL(38, 18))) AS HUGEINT)
    ELSE {cast}(x AS HUGEINT) END
"""


def query_of(definition: FunctionDefinition) -> str:
    """It takes the arguments as one JSON object, and gives the JSON `{"value": ...}`."""
    result = definition.result.parsed
    try:
        body = sqlglot.parse_one(definition.body, dialect=DIALECT)
        _refuse_the_unknown(body)
        typed = exp.Cast(this=exp.Paren(this=body), to=result.copy())
        _match_databricks(typed)
        value = exp.Cast(this=typed, to=result.transform(_decimal_as_text))
        text = value.sql(_ENGINE, unsupported_level=ErrorLevel.RAISE)
    except (SqlglotError, RecursionError) as error:
        cause = str(error).splitlines()[0]
        raise ContractError(f"its SQL cannot be run on this host ({cause:.200})") from None
    query = f"SELECT to_json({{'value': {text}}})"
    if not definition.parameters:
        return query
    fields = ", ".join(
        f"{quoted(name, _ENGINE)} {sql.parsed.sql(_ENGINE)}"
        for name, sql in definition.parameters.items()
    )
    arguments = f"SELECT unnest(CAST(CAST($1 AS JSON) AS STRUCT({fields})))"
    return f"{query} FROM ({arguments}) AS {quoted(definition.name[-1], _ENGINE)}"


def _refuse_the_unknown(body: exp.Expr) -> None:
    own = {cte.alias.lower() for cte in body.find_all(exp.CTE)}
    for table in body.find_all(exp.Table):
        if table.name and (table.db or table.name.lower() not in own):
            raise ContractError(f"it reads {table.sql(DIALECT)}, which needs warehouse=")
    for node in body.walk():
        if type(node) not in _VERIFIED:
            raise ContractError(f"it uses {node.sql(DIALECT):.80}, which needs warehouse=")


def _match_databricks(tree: exp.Expr) -> None:
    """Rewrite the expressions for which DuckDB would give another answer than Databricks."""
    for node in reversed(list(tree.walk())):  # the innermost first, since they are copied
        if isinstance(node, exp.Div | exp.IntDiv | exp.Mod):
            node.set("expression", _filled(_NOT_ZERO, node.expression))
        elif isinstance(node, exp.Cast) and node.to.is_type(*_INTEGERS):
            cast = "TRY_CAST" if isinstance(node, exp.TryCast) else "CAST"
            node.set("this", _filled(_TRUNCATED.format(cast=cast), node.this))
        elif isinstance(node, exp.Cast) and node.to.is_type("decimal") and not node.to.expressions:
            node.set("to", exp.DataType.build("decimal(10, 0)"))
        elif isinstance(node, exp.Like):
            node.replace(exp.Escape(this=node.copy(), expression=exp.Literal.string("\\")))


def _filled(template: str, value: exp.Expr) -> exp.Expr:
    tree = sqlglot.parse_one(template, dialect=_ENGINE)
    for place in list(tree.find_all(exp.Column)):
        place.replace(value.copy())
    return tree


def _decimal_as_text(node: exp.Expr) -> exp.Expr:
    """As a JSON number it would lose digits."""
    is_decimal = isinstance(node, exp.DataType) and node.is_type("decimal")
    return exp.DataType.build("text") if is_decimal else node
