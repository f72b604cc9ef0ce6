"""Loading a pod's exit contract from YAML."""

from pathlib import Path

import pytest

from podwall import DefinitionError, Pod
from tests.pods.triage import Verdict, accept, member

TEXT = Path(__file__).with_name("contract.yaml").read_text()


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **options):
        (path := tmp_path / "pod.yaml").write_bytes(text.encode(encoding))
        code = {"members": [member("a")], "verdict": Verdict, "default": Verdict.UNKNOWN}
        return Pod.from_yaml(path, **code, **options)

    return load


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TEXT, "utf-8"),
        (TEXT.replace("\n", "\r\n"), "utf-8-sig"),
        (TEXT, "utf-16"),
        ("---\n# Ours\n" + TEXT.replace("60000", "60_000").replace("required", "yes"), "utf-8"),
    ],
)
def test_a_contract_reads_alike_however_it_was_saved(load, text, encoding):
    pod = load(text, encoding)
    assert (pod.name, pod.owner, pod._terms.checkpoint) == ("flaky_triage", "ci-oncall", "accept")
    assert (pod._terms.tokens, pod._terms.seconds, pod._terms.rounds) == (60_000, 300, 3)


@pytest.mark.parametrize("line", [line for line in TEXT.splitlines() if line != "budget:"])
def test_a_missing_key_is_named(load, line):
    with pytest.raises(DefinitionError, match=f"{line.split(':')[0].strip()}' is missing"):
        load(TEXT.replace(line + "\n", ""))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_rounds", "max_round", r"'budget.max_round' is unknown \(is it 'max_rounds'\?\)"),
        ("owner:", "Owner:", r"'Owner' is unknown \(is it 'owner'\?\)"),
        ("dissent: required", "dissent:", "'dissent' is empty"),
        ("dissent: required", "owner: other", "line 9 .* 'owner' is written twice"),
        ("60000", "60k", "'budget.max_tokens'.*got '60k'"),
        ("300", "0", "'budget.max_wall_clock_s'.*greater than 0"),
        ("  max_rounds", "\tmax_rounds", "line 6 is not valid YAML"),
        ("swarm: ", "swarm:\xa0", "line 2 is not valid YAML.* Line 1 has a no-break space"),
        ("swarm: ", "```yaml\nswarm: ", "line 1 is not valid YAML.* found character '`'"),
        ("@v2", "@v3", "the verdict in the code is 'Verdict@v2'"),
        ("triage.accept", "triage.acept", "'tests.pods.triage.acept', which cannot be imported"),
        ("triage.accept", "triage.CASE", "not a function"),
        (TEXT, "", "must have the keys swarm, owner"),
    ],
)
def test_a_fault_is_named_with_the_file(load, old, new, message):
    with pytest.raises(DefinitionError, match=f"pod.yaml: .*{message}"):
        load(TEXT.replace(old, new))


def test_code_may_supply_the_validator_that_the_file_names(load):
    elsewhere = TEXT.replace("tests.pods.triage", "spine.checkpoints")
    assert load(elsewhere, checkpoint=accept)._terms.checkpoint == "accept"
    with pytest.raises(DefinitionError, match="checkpoint= is 'accept'"):
        load(elsewhere.replace(".accept", ".other"), checkpoint=accept)
