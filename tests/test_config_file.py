from pathlib import Path

import pytest

from lightning_fastpath import FastPath
from lightning_fastpath.bench.jobs import Job, with_variants
from lightning_fastpath.errors import ConfigError


def load(text):
    Path("options.yaml").write_text(text)
    return FastPath.from_config("options.yaml")._options


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("fastpath:\nexclude: [a]\n", 2, "`exclude` is outside `fastpath`"),
        ("fastpath:\nexlude: [a]\n", 2, "`exlude` is outside"),
        ("fastpath: true\nverify: false\n", 2, "`verify` is outside"),
        ("strict: true\nfastpath:\n  verify: false\n", 1, "`strict` is outside"),
        ("fastpath:\n  exclude: [a]\nexclude: [b]\n", 3, "`exclude` is outside"),
        ("seed: 1\nfastpath:\nbackend: eager\n", 3, "`backend` is outside"),
        ("seed: 1\nfastpath:\noptimizer: torch\n", 3, "`optimizer` is outside"),
        ("seed: 1\nfastpath:\n  verify: no\nseeds: 2\ncuda_graphs: no\n", 5, "`cuda_graphs` is outside"),
        ("model:\n  width: 3\n  fastpath:\n  tune: 20\n", 4, "`tune` is outside `model.fastpath`"),
        ("model:\n  fastpath:\nregions: [a]\n", 3, "`regions` is outside `model.fastpath`"),
        ("model:\n  fastpath: true\nfastpath:\n  verify: false\n", 3, "`fastpath` is outside"),
        ("seed: 1\nfastpath: true\nfastpath.verify: false\n", 3, "`fastpath.verify` is outside"),
        ("exclude: [a]\nexclude: [b]\n", 2, "`exclude` is given twice, and the one on line 1"),
        ("exclude: [a]\n'exclude': [b]\n", 2, "given twice"),
        ("fastpath:\n  verify: no\nfastpath:\n  strict: yes\n", 3, "`fastpath` is given twice"),
        ("model:\n  fastpath:\n    verify: no\nmodel:\n  width: 3\n", 4, "`model` is given twice"),
        ("regions:\n  - path: a\n    verify: no\n    path: b\n", 4, "`path` is given twice"),
        ("backend_options:\n  mode: default\n  mode: max-autotune\n", 3, "`mode` is given twice"),
        ("regions:\n  - a\n  - path: a\n    verify: no\n", 4, "lists 'a' twice"),
        ("regions:\n  - path: a\n  - verify: no\n", 3, "needs a `path`"),
        ("regions:\n  - path: a\n  - path: b\n    verfy: no\n", 4, "Did you mean 'verify'"),
        ("verify: no\nbackend_options:\nmode: default\n", 3, "Unknown FastPath option 'mode'"),
        ("verify: no\n---\nstrict: yes\n", 3, "second YAML document"),
        ("verify: no\nplan: 2026-13-45\n", 2, "`plan` for a timestamp.*Quote it"),
        ("verify: no\nplan: 2026-12-01\n", 2, "Quote a name"),
        ("verify: no\nexclude: [1.10]\n", 2, "Quote one"),
        ("verify: no\nexclude: [*.gate]\n", 2, "Quote a glob"),
        ("verify: no\nstrict:\n", 2, "`strict` cannot be None"),
        ("verify: no\nbackend: inducter\n", 2, "Did you mean 'inductor'"),
        ("fastpath:\n\tverify: no\n", 2, "indent with spaces"),
        ("seed: 1\nfastpath:\n  verify:no\n", 2, "name: value"),
    ],
)
def test_a_file_that_would_lose_an_option_is_refused_with_its_line(text, line, message):
    with pytest.raises(ConfigError, match=rf"options\.yaml, line {line}: .*{message}"):
        load(text)


@pytest.mark.parametrize(
    "text",
    [
        "---\nverify: false\n...\n---\n",
        "base: &base {verify: true}\nfastpath:\n  <<: *base\n  verify: false\n",
        "fastpath: {verify: false}\noptimizer: {name: adamw}\n",
        "fastpath: {verify: false}\nbackend: nccl\noptimizer: adamw\nseed: 1\nstrict: true\n",
        "fastpath: {verify: false}\nverify: true\nseed: 1\n",
        "model:\n  channels_last: true\n  width: 3\n  fastpath: {verify: false}\n",
        "seed: 1\nseed: 2\nday: 2026-13-45\nnet: !custom {}\nfastpath: {verify: false}\n",
    ],
)
def test_what_belongs_to_other_programs_is_left_alone(text):
    assert load(text) == FastPath(verify=False)._options


def test_a_mapping_is_held_to_the_same_rule():
    with pytest.raises(ConfigError, match="`exclude` is outside `fastpath`"):
        FastPath.from_config({"fastpath": None, "exclude": ["a"]})


def test_a_file_that_holds_itself_is_refused():
    with pytest.raises(ConfigError, match="holds itself"):
        load("regions: &all [*all]\n")


@pytest.mark.parametrize(
    ("variant", "message"), [("options.yaml", "line 2: `tune` is"), ("exclude=a,exclude=b", "an option twice")]
)
def test_a_variant_on_the_command_line_loses_no_option(variant, message):
    Path("options.yaml").write_text("verify: no\ntune: soon\n")
    with pytest.raises(ConfigError, match=message):
        with_variants(Job("train.py", "build"), [variant])


def test_another_programs_enabled_may_follow_the_section_unless_it_might_be_meant_to_switch_off():
    assert FastPath.from_config({"fastpath": {"strict": True}, "enabled": True})._options.enabled
    with pytest.raises(ConfigError, match="`enabled` is outside `fastpath`"):
        FastPath.from_config({"fastpath": {"strict": True}, "enabled": False})
