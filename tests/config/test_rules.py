"""The ready-made rule for a range."""

import pytest

from rpki_supervisor import ConfigurationError, LiveConfig, Rule


def problems(file, rule, **overrides):
    try:
        LiveConfig(file, rules=[rule], overrides={k.replace("__", "."): v for k, v in overrides.items()})
    except ConfigurationError as error:
        return list(map(str, error.problems))
    return []


def test_a_range_includes_its_ends_and_checks_defaults(file):
    assert problems(file, Rule.in_range("startup_timeout", 30, 30)) == []
    assert problems(file, Rule.in_range("startup_timeout", 1, 29.5)) == [
        "startup_timeout: should be at least 1 and at most 29.5"
    ]


def test_a_star_checks_every_source_that_has_the_setting_and_names_each(file):
    assert problems(file, Rule.in_range("groups.*.sources.*.port", maximum=100)) == [
        "groups.main.sources.a.port: should be at most 100",
        "groups.main.sources.b.port: should be at most 100",
    ]
    assert problems(file, Rule.in_range("groups.main.sources.*.poll_interval", maximum=1)) == []


def test_never_is_above_every_maximum(file):
    never = {"groups__spare__sources__c__max_age": "never"}
    assert problems(file, Rule.in_range("groups.*.sources.*.max_age", minimum=60), **never) == []
    assert len(problems(file, Rule.in_range("groups.*.sources.*.max_age", maximum=1e9), **never)) == 1


def test_a_listener_is_checked_only_if_it_is_on(file):
    rule = Rule.in_range("service.rtr.max_connections", maximum=10)
    assert problems(file, rule) == []
    assert len(problems(file, rule, service__rtr__listen=["127.0.0.1:0"])) == 1


@pytest.mark.parametrize("path", ["startup_timout", "groups.*.sources.*.host", "limits", "groups.*", "*"])
def test_a_range_on_a_path_that_holds_no_number_is_refused_at_once(path):
    with pytest.raises(ConfigurationError, match="not a setting that holds a number"):
        Rule.in_range(path, 0, 1)
