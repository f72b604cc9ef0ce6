import json
from pathlib import Path

import pytest

from podwall import InputError
from podwall.paths.readers.rows import Fields
from podwall.paths.readers.sources import read_log
from tests.paths.flows import chain

HEADER = "run_id,ts,from,to\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(*contents, **options):
    names = [f"log{number}" for number in range(len(contents))]
    for name, content in zip(names, contents, strict=True):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_log(names, **options)


def runs(*contents, **options):
    log = read(*contents, **options)
    return sorted([log.edges[code] for code in route] for route in log.signatures.elements())


def line(ts, sender, recipient, run="r"):
    return json.dumps({"run_id": run, "ts": ts, "from": sender, "to": recipient}) + "\n"


@pytest.mark.parametrize(
    ("early", "late"),
    [
        (9, 10),
        ("9", "10"),
        (-1.5, 0),
        ("1.5e-05", "0.1"),
        ("99999", "1e+05"),
        ("1.740819599123E+12", "1.740819599124E+12"),
        ("1.7408195991234565e+18", "1.7408195991234568e+18"),
        ("20250301T100000+0200", "20250301T090000Z"),
        (1_700_000_000_000_000_001, 1_700_000_000_000_000_002),
        ("2025-03-01T10:00:00+02:00", "2025-03-01T09:00:00Z"),
        ("2025-03-01 09:00:00.000001", "2025-03-01T04:00:00.000002-0500"),
        (1_740_819_599, "2025-03-01T09:00:00Z"),
    ],
)
def test_messages_are_put_in_the_order_of_their_times(early, late):
    assert runs(line(late, "b", "c") + line(early, "a", "b")) == [chain(*"abc")]


def test_equal_times_keep_the_order_of_the_file():
    assert runs(line(2, "z", "y") + line(2, "y", "a") + line(1, "m", "z")) == [chain(*"mzya")]


def test_a_run_may_span_files_of_different_kinds():
    assert runs(HEADER + "7,2,b,c\n", line(1, "a", "b", run=7)) == [chain(*"abc")]


def test_a_list_of_recipients_is_a_message_to_each():
    assert runs(line(1, "a", ["b", "c"])) == [[("a", "b"), ("a", "c")]]


@pytest.mark.parametrize("other", ["zoë b", "Zoe\u0308 B", "Zoë\xa0B", "Zoë B.", " Zoë B"])
def test_names_that_look_alike_stay_apart_and_are_remarked_on(other):
    log = read(line(1, "Zoë B", "Zoë C") + line(2, other, "Zoë C"))
    (remark,) = log.remarks
    assert (len(log.edges), ascii(other) in remark, "two agents" in remark) == (2, True, True)


def test_fields_may_have_other_names_and_be_nested():
    record = json.dumps({"id": 1, "at": 1, "hop": {"src": "a", "dst": "b"}})
    assert runs(record, fields=Fields("id", "at", "hop.src", "hop.dst")) == [chain(*"ab")]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + (line(1, "a", "b") + "\n" + line(2, "b", "c")).replace("\n", "\r\n"),
        f"[{line(1, 'a', 'b')},{line(2, 'b', 'c')}]",
        json.dumps([json.loads(line(1, "a", "b")), json.loads(line(2, "b", "c"))], indent=2),
        "\ufeffRun_ID; TS; From; To\r\nr; 1; a; b\r\n;;;\r\nr; 2; b; c\r\n",
        "Run ID,TS,From,To\nr,1,a,b\nr,2,b,c\n",
        "Export of March\n\nto\tfrom\tts\trun_id\nb\ta\t1\tr\nc\tb\t2\tr",
        'run_id,ts,from,to,text\nr,1,a,b,"two\nlines, ""quoted"""\nr,2,b,c,\n',
        f"{HEADER}r,1,a,b\n{HEADER}r,2,b,c\n",
        b"run_id,ts,from,to,text\nr,1,a,b,caf\xe9\nr,2,b,c,\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(content):
    assert runs(content) == [chain(*"abc")]


@pytest.mark.parametrize(
    ("broken", "why"),
    [
        ('{"run_id": "r", "ts"\n', "not valid JSON"),
        ("[1, 2]\n", "must be a JSON object"),
        ("[" * 100_000 + "\n", "nested too deeply"),
        ('{"run_id": "r", "ts": 1, "from": "a"}\n', "no field 'to'.*--to names another"),
        (line("yesterday", "a", "b"), "neither a number nor an ISO time"),
        (line(float("nan"), "a", "b"), "neither a number nor an ISO time"),
        (line(True, "a", "b"), "neither a number nor an ISO time"),
        (line(1, None, "b"), "the sender is empty"),
        (line(1, "a", {"name": "b"}), "the recipient must be text"),
        (line(1, "a", "\ud800"), "not UTF-8"),
        (line(1, "a", "b", run=""), "the run id is empty"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_line_is_named_or_else_skipped_and_counted(broken, why):
    files = line(0, "a", "b"), line(1, "b", "c") + "\n" + broken + line(2, "c", "d")
    with pytest.raises(InputError, match=f"log1, line 3: .*{why}.*--skip-bad"):
        read(*files)
    assert runs(*files, skip_bad=True) == [chain(*"abcd")]
    assert read(*files, skip_bad=True).skipped == 1


@pytest.mark.parametrize("cell", ["1.74082E+12", "1,74082E+12", "1.74e9", "2E+18"])
@pytest.mark.parametrize(("row", "role"), [("r;{};a;b", "time"), ("{};1;a;b", "run id")])
def test_a_number_that_a_spreadsheet_rounded_is_refused(row, role, cell):
    with pytest.raises(InputError) as refusal:
        read("run_id;ts;from;to\n" + row.format(cell))
    assert f"line 2: the {role} {cell} may be rounded, as spreadsheets do" in str(refusal.value)


def test_a_hexadecimal_run_id_is_not_taken_for_a_rounded_number():
    assert runs(f"{HEADER}1e23,1,a,b\n") == [chain(*"ab")]


def test_a_broken_first_line_is_named_too():
    with pytest.raises(InputError, match="log0, line 1: not valid JSON"):
        read('"from": "a"}\n' + line(1, "a", "b"))


def test_a_broken_row_is_named_by_its_line_in_the_file():
    with pytest.raises(InputError, match="log0, line 4: 2 cells, where the header has 5"):
        read('run_id,ts,from,to,text\nr,1,a,b,"two\nlines"\nr,2\n')


def test_stray_quotes_between_tabs_join_no_messages():
    with pytest.raises(InputError, match="line 2: a quote joins the next lines"):
        read('run_id\tts\tfrom\tto\ttext\nr\t1\ta\tb\t"so\nr\t2\tb\tc\t12"\n', skip_bad=True)


def test_an_open_quote_is_never_skipped_with_the_rows_that_it_swallows():
    with pytest.raises(InputError, match="line 2: a quote opens here"):
        read(f'{HEADER}r,1,"a,b\nr,2,b,c\nr,3,c,d\n', skip_bad=True)


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("", "The log is empty"),
        ("\n \n", "The log is empty"),
        ("[]", "The log is empty"),
        (HEADER, "The log is empty"),
        ("run_id,ts,sender,to\nr,1,a,b\n", "no columns named 'from'.*--from"),
        ('```json\n[{"source": "a", "content": ""}]\n```', "line 1: there is text above the JSON"),
        (HEADER.encode("utf-16"), "not UTF-8 text"),
    ],
)
def test_a_log_that_cannot_be_used_says_why(content, why):
    with pytest.raises(InputError, match=why):
        read(content)


def span(name, start, end, parent=None, operation="invoke_agent"):
    key = "gen_ai.tool.name" if operation == "execute_tool" else "gen_ai.agent.name"
    attributes = {"gen_ai.operation.name": operation, key: name}
    return {
        "traceId": "t",
        "spanId": name,
        "parentSpanId": parent,
        "name": f"{operation} {name}",
        "startTimeUnixNano": str(start),
        "endTimeUnixNano": str(end),
        "attributes": [{"key": k, "value": {"stringValue": v}} for k, v in attributes.items()],
    }


def otlp(*spans):
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}) + "\n"


def test_a_call_is_two_messages_wherever_its_parent_is_exported():
    child = otlp(span("search", 3, 4, "model", "execute_tool"))
    parents = otlp(span("model", 2, 5, "lead", "chat")) + otlp(span("lead", 1, 9))
    assert runs(child, parents) == [chain("user", "lead", "search", "lead", "user")]


def test_outermost_agents_hand_over_and_those_that_overlap_are_side_by_side():
    (run,) = runs(otlp(span("a", 1, 2), span("b", 3, 6), span("c", 4, 5)))
    assert run == [("user", "a"), ("a", "b"), ("a", "c"), ("b", "user"), ("c", "user")]


@pytest.mark.parametrize("suffix", ["", "_agent"])
def test_a_langgraph_has_the_same_flow_whatever_its_functions_are_called(suffix):
    def traced(label, kind, node, start, end, parent=None, **more):
        more["openinference.span.kind"] = "AGENT" if "agent" in label else kind
        more["metadata"] = json.dumps({"langgraph_node": node})
        ids = {"trace_id": "t", "span_id": f"s{start}", "parent_id": parent}
        return ids | {"name": label, "start_time": start, "end_time": end, "attributes": more}

    plan, search = f"plan{suffix}", f"search{suffix}"
    spans = [
        traced("__start__", "CHAIN", "__start__", 1, 2),
        traced(plan, "CHAIN", plan, 3, 8),
        traced(search, "TOOL", plan, 4, 5, "s3", **{"tool.name": search}),
        traced(f"route_to{suffix}", "CHAIN", plan, 6, 7, "s3"),
        traced("write", "CHAIN", "write", 9, 10),
    ]
    assert runs(json.dumps(spans)) == runs(
        "".join(
            line(time, *edge)
            for time, edge in enumerate(chain("user", plan, search, plan, "write", "user"))
        )
    )


def test_a_trace_with_no_agent_says_which_attributes_it_lacks():
    with pytest.raises(InputError, match="no span has the gen_ai or OpenInference attributes"):
        read(otlp(span("a", 1, 2) | {"attributes": []}))


def test_a_broken_span_is_named():
    with pytest.raises(InputError, match="log0, line 1, span 2: the time 'soon'"):
        read(otlp(span("a", 1, 2), span("b", "soon", 2)))


def test_a_flat_span_needs_its_start_only_if_it_counts():
    def flat(operation):
        timeless = span("b", 2, 3, "a", operation) | {"startTimeUnixNano": None}
        return json.dumps([span("a", 1, 4), timeless])

    assert runs(flat("chat")) == [chain("user", "a", "user")]
    with pytest.raises(InputError, match="item 2: the time None"):
        read(flat("execute_tool"))


def test_each_autogen_dump_is_a_run_in_which_events_are_not_turns():
    messages = [
        {"source": "user", "content": "", "type": "TextMessage"},
        {"source": "other", "content": [], "type": "ToolCallRequestEvent"},
        {"source": "triage", "content": "", "type": "HandoffMessage", "target": "refunds"},
        {"source": "refunds", "content": "", "type": "TextMessage"},
    ]
    dumps = json.dumps(messages), json.dumps({"messages": messages}, indent=1)
    assert runs(*dumps) == [chain("user", "triage", "refunds")] * 2


@pytest.mark.parametrize("ends", [("source", "target"), ("sender", "recipient")])
def test_a_log_under_other_names_is_not_taken_for_autogen(ends):
    record = {"run_id": "r", "at": 1, ends[0]: "a", ends[1]: "b", "role": "user", "content": ""}
    with pytest.raises(InputError, match="line 1: no field 'ts'"):
        read(json.dumps(record))
    assert runs(json.dumps(record), fields=Fields("run_id", "at", *ends)) == [chain(*"ab")]


def test_a_file_that_is_named_twice_is_read_once():
    once = read(line(1, "a", "b"))
    assert read_log(["log0", "./log0"]) == once


def test_a_document_with_one_message_on_each_line_is_no_json_lines():
    turns = [json.dumps({"source": name, "type": "TextMessage", "content": ""}) for name in "abc"]
    assert runs('{"messages": [\n' + ",\n".join(turns) + "\n]}") == [[("a", "b"), ("b", "c")]]
