import pytest

from lightning_fastpath import FastPath
from lightning_fastpath.errors import ConfigError
from tests.training import ROOT, Task, fit


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cuda_graph": True}, "Did you mean 'cuda_graphs'"),
        ({"thruput": True}, "Did you mean 'throughput'"),
        ({"group_norm": "tritan"}, "Did you mean 'triton'"),
        ({"optimizer": True}, "Valid: 'auto', 'torch'"),
        ({"verify": 2}, "cannot be 2"),
        ({"backend": "inducter"}, "Did you mean 'inductor'"),
        ({"backend": None}, "a name or a callable"),
        ({"backend_options": {"max_autotun": True}}, "Did you mean 'max_autotune'"),
        ({"backend_options": {"mode": "fastest"}}, "unknown mode"),
        ({"backend": "eager", "backend_options": {"a": 1}}, "no compiler"),
        ({"regions": [{"backend": "eager"}]}, "needs a `path`"),
        ({"regions": [{"path": "net", "bakend": "eager"}]}, "Did you mean 'backend'"),
        ({"regions": [Task()]}, "dotted path"),
        ({"regions": ["net", {"path": "net", "verify": False}]}, "lists 'net' twice"),
        ({"tune": "quickly"}, "the seconds that the search may take"),
        ({"tune": -5}, "the seconds that the search may take"),
        ({"plan": True}, "`tune=True` makes one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "options",
)
def test_a_wrong_option_is_refused_at_once(options, message):
    with pytest.raises(ConfigError, match=message):
        FastPath(**options)


@pytest.mark.parametrize("options", [{"cuda_graphs": True}, {"group_norm": "triton"}])
def test_what_cannot_exist_on_the_device_is_refused_before_the_first_step(options, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    model = Task()
    with pytest.raises(ConfigError, match="CUDA device"):
        fit(lambda: model, FastPath(**options))
    assert model.losses == []


@pytest.mark.parametrize(
    "text",
    [
        b"regions: [net]\ncuda_graphs: false\n",
        b"\xef\xbb\xbfregions: net\r\nbackend: Auto\r\ncuda_graphs: 'False'\r\n",
        b"model:\n  width: 3\n  fastpath:\n    regions:\n      - path: net\n    cuda_graphs: off\n",
        "fastpath: {regions: net, cuda_graphs: no}".encode("utf-16"),
    ],
)
def test_a_config_file_means_what_it_seems_to(text, tmp_path):
    (tmp_path / "config.yaml").write_bytes(text)
    assert FastPath.from_config("config.yaml")._options == FastPath(["net"], cuda_graphs=False)._options


@pytest.mark.parametrize(
    ("text", "message"), [("a: [", "Cannot read"), ("- net", "mapping"), ("fastpath: false", "off")]
)
def test_an_unusable_config_file_is_refused(text, message, tmp_path):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        FastPath.from_config("config.yaml")


def test_backend_options_reach_the_backend():
    seen = []

    def backend(graph, example_inputs, options):
        seen.append(options)
        return graph.forward

    fit(Task, FastPath(backend=backend, backend_options={"level": 3})).assert_fast()
    assert seen == [{"level": 3}]


@pytest.mark.parametrize("path", sorted((ROOT / "configs/fastpath").iterdir()), ids=lambda path: path.stem)
def test_each_ready_config_sets_options(path):
    assert FastPath.from_config(path)._options != FastPath()._options


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("True", 300),
        ('"true"', 300),
        ("on", 300),
        ("1", 1),
        ('"1"', 1),
        ("060", 60),
        ("90", 90),
        ('"90"', 90),
        ("off", None),
        ('"0"', None),
        ("", None),
    ],
)
def test_tune_as_people_type_it(tmp_path, text, seconds):
    (tmp_path / "config.yaml").write_bytes(f"\ufefffastpath:\r\n  tune: {text}\r\n  plan:\r\n".encode())
    assert FastPath.from_config(tmp_path / "config.yaml")._options.tune_seconds == seconds
