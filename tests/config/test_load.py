import json
import random

import pytest

from streamkm.config import Config, load_config
from streamkm.config.convert import list_settings
from streamkm.errors import ConfigError


@pytest.fixture
def load_text(tmp_path):
    def write_and_load(text, *overrides):
        path = tmp_path / "config.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(path, overrides)

    return write_and_load


@pytest.fixture
def get_error_message(load_text):
    def load_invalid(text, *overrides):
        with pytest.raises(ConfigError) as exception_info:
            load_text(text, *overrides)
        return str(exception_info.value)

    return load_invalid


@pytest.mark.parametrize(
    "text", ["", "# nothing\n", "kafka:\nmodel: {}\n", "\ufeff---\r\nlog:\r\n"]
)
def test_empty_file_or_section_gives_defaults(load_text, text):
    assert load_text(text) == Config() == load_config(None)


def test_values_are_converted_to_setting_type(load_text):
    config = load_text(
        """
        kafka: {api_version: 2.10, group: 2024, session_timeout: 1.5m, tls: yes}
        features: {no: , 007: {categories: [yes, no, 07, 7, true]}}
        model: {k: "5", half_life: 1e5}
        outputs: {alerts: off, rejects: "off"}
        http: {token: 0123}
        """
    )
    assert (config.kafka.api_version, config.kafka.group) == ("2.10", "2024")
    assert (config.kafka.session_timeout, config.kafka.tls) == (90, True)
    assert list(config.features) == ["no", "007"]
    assert config.features["007"].categories == ("yes", "no", "07", 7, True)
    assert (config.model.k, config.model.half_life) == (5, 100_000)
    assert (config.outputs.alerts, config.outputs.rejects) == (False, "off")
    assert config.http.token.get_value() == "0123"


def test_yaml_anchors_and_merges(load_text):
    features = load_text("features: {a: &amount {log: true}, b: {<<: *amount, weight: 2}}").features
    assert (features["b"].log, features["b"].weight) == (True, 2)


def test_variables_expand_to_values_and_add_no_structure(load_text, monkeypatch):
    monkeypatch.setenv("K", "12")
    monkeypatch.setenv("TOKEN", "a, b: {c} #d ${K}")
    monkeypatch.setenv("EMPTY", "")
    config = load_text(
        """
        # ${UNSET} in a comment needs no value
        model: {k: ${K}}
        http: {token: ${TOKEN}, port: ${EMPTY:-81}}
        kafka: {group: "team-${UNSET:-a}-${K}"}
        id_field: $${K}
        """,
        "batch.max_events=${K}",
    )
    assert (config.model.k, config.http.port, config.batch.max_events) == (12, 81, 12)
    assert config.http.token.get_value() == "a, b: {c} #d ${K}"
    assert (config.kafka.group, config.id_field) == ("team-a-12", "${K}")


def test_unset_variable_is_an_error_unless_overridden(load_text, get_error_message):
    assert load_text("id_field: ${UNSET}", "id_field=user").id_field == "user"
    assert "UNSET is not set" in get_error_message("features: [a, ${UNSET}]", "features.a.log=true")
    assert "UNSET is not set" in get_error_message("http: {token: ${UNSET}}", "http.port=0")


def test_overrides_apply_in_order_and_preserve_sibling_keys(load_text):
    config = load_text(
        "model: {k: 3, seed: 9}\nfeatures: [emp.var.rate, age]",
        *("model.k=4", "model.k=5", "model.half_life=null", "features.emp.var.rate.log=true"),
        *("kafka.options.linger.ms=7", "http.token=a=b#c"),
    )
    assert (config.model.k, config.model.seed, config.model.half_life) == (5, 9, None)
    assert (config.features["emp.var.rate"].log, config.features["age"]) == (True, None)
    assert config.kafka.options["linger.ms"].get_value() == "7"
    assert config.http.token.get_value() == "a=b#c"
    assert (
        load_text("", "features=[a, b]")
        == load_text("", "features=a,b")
        == load_text("features: [a, b]")
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "model: {halflife: 1h}",
            "config.yaml: model.halflife is not a setting. Did you mean model.half_life?",
        ),
        ("Kafka: {}", "Did you mean kafka?"),
        ("k: 5", "Did you mean model.k?"),
        ("features: {a: {lgo: true, logs: true}}", "features.a.lgo is not a setting."),
        ("batch: {zzz: 1}", "The settings here are max_events, max_wait"),
        ("model: {metric: Cosine}", "Did you mean cosine?"),
        ("model: {k: 0}", "model.k is '0'. Use auto or a whole number (at least 1"),
        ("model: {k: 2.5}", "model.k is '2.5'. Use auto or a whole number"),
        ("model: {k: true}", "model.k is 'true'"),
        ("batch: {max_events: }", "batch.max_events is empty"),
        ("outliers: {threshold: nan}", "outliers.threshold is 'nan'"),
        ("batch: {max_wait: 20}", "such as 20ms"),
        ("batch: {max_wait: 20 parsecs}", "such as 20ms"),
        ("features: {a: {weight: heavy}}", "features.a.weight is 'heavy'. Use a number"),
        ("model: [k]", "model is a list. Use a mapping"),
        ("features: [a, {b: 1}]", "features[1] is a mapping. Use text"),
        ("model: {k: 1}\nmodel: {seed: 2}", "line 2 sets model a second time"),
        ("model:\n\tk: 3", "line 2 is not valid YAML"),
        ("id_field: ${UNSET}", "id_field: the environment variable UNSET is not set"),
        ("id_field: !!python/object/apply:os.getcwd []", "has a YAML tag"),
        ("a,b\n1,2\n", "contains no settings"),
        ("id_field: é".encode("cp1252"), "Save the configuration as UTF-8"),
        ("kafka: {group: my group}", "kafka.group is 'my group'"),
        ("kafka: {bootstrap_servers: 'a:99999'}", "Write host:port"),
        ("kafka: {tls: {cert_file: a.pem}}", "kafka.tls: mutual TLS needs both"),
        ("kafka: {sasl: {mechanism: OAUTHBEARER}}", "kafka.sasl.oauth and mechanism"),
        ("outputs: {rejects: streamkm.model}", "outputs.rejects is one of the group's own"),
        ("outputs: {alerts: features}", "outputs.alerts is the input topic"),
    ],
)
def test_error_names_the_setting_and_the_remedy(get_error_message, text, expected):
    assert expected in get_error_message(text)


@pytest.mark.parametrize(
    "option",
    ["enable.auto.commit", "enable_auto_commit", "topic.request.required.acks", "group_id"],
)
def test_reserved_client_options_are_refused(get_error_message, option):
    assert f"kafka.options.{option} is refused" in get_error_message(
        "", f"kafka.options.{option}=1"
    )


def test_client_options_cannot_disable_tls(get_error_message):
    assert "override" in get_error_message(
        "kafka: {tls: true, options: {security.protocol: PLAINTEXT}}"
    )


def test_missing_file_and_malformed_override_raise_config_error(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: No such file"):
        load_config(tmp_path / "absent.yaml")
    with pytest.raises(ConfigError, match="--set takes KEY=VALUE"):
        load_config(None, ["model.k"])


def test_oversized_and_exponential_documents_are_rejected(get_error_message):
    assert "over 1 MiB" in get_error_message("#" * (2 << 20))
    assert "nested too deeply" in get_error_message("[" * 5000 + "]" * 5000)
    assert "nested too deeply" in get_error_message("features: &a [*a]")
    lines = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(9)]
    assert "repeated too often" in get_error_message("\n".join(["a0: &a0 x", *lines]))


@pytest.mark.parametrize(
    "text",
    [
        "kafka: {sasl: {password: [hunter2]}}",
        "kafka: {sasl: {pasword: hunter2}}",
        "kafka: {sasl: {password:hunter2}}",
        "kafka: {sasl: {password: a,hunter2}}",
        "kafka: {sasl: hunter2}",
        "kafka: {sasl: {password: *hunter2}}",
        "kafka: {sasl: {password: !hunter2 }}",
        'kafka: {sasl: {password: "hunter2}}',
        "kafka:\n sasl:\n  password: hunter2: x",
        "kafka: {bootstrap_servers: 'ssl://me:hunter2@host:9092'}",
        "kafka: {options: {acks: hunter2}}",
    ],
)
def test_errors_omit_passwords(get_error_message, text):
    assert "hunter2" not in get_error_message(text)


def test_repr_omits_passwords(load_text):
    config = load_text(
        """
        kafka:
          sasl: {username: me, password: hunter2}
          tls: {key_password: hunter2}
          options: {ssl.keystore.password: hunter2}
        http: {token: hunter2}
        input: {registry: {password: hunter2}}
        """
    )
    assert "hunter2" not in f"{config} {config!r} {config.kafka.sasl.password}"


@pytest.mark.slow
def test_any_value_for_any_setting_loads_or_raises_config_error():
    values = [
        None,
        True,
        -1,
        0,
        1,
        1e308,
        10**400,
        "",
        "auto",
        "5s",
        "9" * 400 + "w",
        "\0",
        "é",
        [],
        [[]],
        ["a"],
        {},
        {"a": {}},
    ]
    names, choose_random, rejected_count = list(list_settings()), random.Random(0).choice, 0
    for _ in range(1500):
        try:
            load_config(
                None,
                [f"{choose_random(names)}={json.dumps(choose_random(values))}" for _ in range(2)],
            )
        except ConfigError:
            rejected_count += 1
    assert 0 < rejected_count < 1500
