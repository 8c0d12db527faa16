from types import SimpleNamespace

import pytest

from curvecast.core.errors import LearnerUnavailable
from curvecast.schemas.requests import SearchSpec
from curvecast.services import search


@pytest.mark.parametrize("method", ["factorial", "hill", "genetic", "scatter", "random"])
def test_a_search_with_no_importable_learner_says_so(method, monkeypatch):
    ranking = [SimpleNamespace(learner="svm", fits=True)]
    monkeypatch.setattr(search, "rank_candidates", lambda *_: ranking)
    monkeypatch.setattr(search, "can_import_learner", lambda name: False)
    with pytest.raises(LearnerUnavailable, match="curvecast doctor"):
        search.select_learner_spaces(SearchSpec(method=method), forecast_table=None)
