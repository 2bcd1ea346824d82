"""What `"recloser.django"` in `INSTALLED_APPS` does."""

from django.apps import AppConfig
from django.core import checks

from ._checks import check_settings
from ._databases import guard_databases


class RecloserConfig(AppConfig):  # type: ignore[misc]
    name = "recloser.django"
    label = "recloser"

    def ready(self) -> None:
        checks.register(check_settings, "recloser")
        guard_databases()
