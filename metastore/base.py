"""The declarative base of the SQL models, their column types and the database's clock."""

from typing import Annotated, Any, ClassVar

from sqlalchemy import JSON, BigInteger, Double, Enum, MetaData, String
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import DeclarativeBase, mapped_column
from sqlalchemy.sql.expression import FunctionElement


class Now(FunctionElement[float]):
    """Unix time by the database's clock, which is the only clock that all hosts share."""

    type = Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _compile_sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _compile_postgresql_now(*_: Any, **__: Any) -> str:
    return "CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS double precision)"


Key = Annotated[str, mapped_column(String(64), primary_key=True)]
Count = Annotated[int, mapped_column(BigInteger)]
CreatedAt = Annotated[float, mapped_column(default=Now())]
Document = dict[str, Any]


def make_enum_type(enum: type) -> Enum:
    """Return a column type that stores `enum` as text, so that a new member needs no migration."""
    return Enum(enum, native_enum=False, length=20, values_callable=lambda e: list(map(str, e)))


class Base(DeclarativeBase):
    """The declarative base. Its naming convention gives constraints the same names everywhere."""

    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar = {Document: JSON, list[str]: JSON, float: Double}
    __mapper_args__: Any = {"eager_defaults": True}  # noqa: RUF012
