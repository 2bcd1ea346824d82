"""What `"recloser.django"` in `INSTALLED_APPS` does."""

from django.apps import AppConfig
from django.core import checks
from django.core.signals import setting_changed

from ._checks import check_settings
from ._databases import guard_databases
from ._settings import follow_addresses


class RecloserConfig(AppConfig):  # type: ignore[misc]
    name = "recloser.django"
    label = "recloser"

    def ready(self) -> None:
        checks.register(check_settings, "recloser")
        guard_databases()
        follow_addresses()
        setting_changed.connect(_follow_a_tests_settings)


def _follow_a_tests_settings(setting: str, **_: object) -> None:
    if setting in ("RECLOSER_ADDRESSES", "RECLOSER_OBSERVE"):
        follow_addresses()
