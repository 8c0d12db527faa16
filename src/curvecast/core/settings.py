"""Settings, read from CURVECAST_* environment variables."""

from pathlib import Path

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from curvecast.core.files import DataDirectories, make_private_directory
from curvecast.core.limits import Limits, Quotas

SHIPPED_SNAPSHOT = Path(__file__).parents[1] / "metastore" / "shipped"
SELECTOR_FILE = "selector.npz"
_STORE_FILE = "store.sqlite"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="CURVECAST_", env_nested_delimiter="__", env_ignore_empty=True, frozen=True
    )

    home: Path = Field(default_factory=lambda: Path.home() / ".curvecast")
    data_dir: Path | None = None
    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    admin_token: SecretStr | None = None
    snapshot: Path = SHIPPED_SNAPSHOT
    limits: Limits = Limits()
    quotas: Quotas = Quotas()
    require_keys: bool = False

    mpi_launcher: str | None = None
    mpi_hosts: str | None = None
    node_name: str | None = None

    reader_processes: PositiveInt = 2
    lease_seconds: PositiveFloat = 30
    max_attempts: PositiveInt = 3

    def has_store(self) -> bool:
        return self.database_url is not None or (self.home.expanduser() / _STORE_FILE).exists()

    def get_store_url(self) -> str:
        if self.database_url:
            return self.database_url.get_secret_value()
        return f"sqlite:///{self.get_home_directory() / _STORE_FILE}"

    def get_home_directory(self) -> Path:
        return make_private_directory(self.home)

    @property
    def directories(self) -> DataDirectories:
        return DataDirectories(self.data_dir or self.get_home_directory() / "data")
