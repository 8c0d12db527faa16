"""Replace outdated meta-features. The stored curves do not depend on them."""

from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import delete, select

from bench.campaign.passes import PASSES
from bench.campaign.tables import CampaignTable
from curvecast.metastore.models import MeasuredTable, MetaFeatures
from curvecast.metastore.store import Store
from curvecast.selector.metafeatures import META_FEATURES_VERSION
from curvecast.services.measuring.tables import TableSource, register_table
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.read import read_table


def refresh_meta_features(store: Store, corpus: list[CampaignTable]) -> None:
    is_outdated = MetaFeatures.version < META_FEATURES_VERSION
    sources = {step.table.name: step.table for steps in PASSES.values() for step in steps(corpus)}
    for name, source in sources.items():
        query = select(MetaFeatures.seed).join(MeasuredTable).filter_by(name=name)
        with store.read() as session:
            seeds = session.scalars(query.where(is_outdated)).all()
        if not seeds:
            continue
        with TemporaryDirectory() as directory:
            table = read_table(
                path := source.write_parquet(Path(directory)), ReadOptions(task=source.task)
            )
        table_source = TableSource(path, ReadOptions(), name, source.family, path.name)
        for seed in seeds:
            table_id = register_table(table, table_source, store, seed)
        with store.write() as session:
            session.execute(delete(MetaFeatures).filter_by(table_id=table_id).where(is_outdated))
