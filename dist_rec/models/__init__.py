"""Models: tensors in, tensors out. `configs/model/NAME.yaml` holds each name's defaults."""

from dist_rec.core.errors import DistRecError, nearest
from dist_rec.models.base import Model
from dist_rec.models.baselines.articles.encoders import Doc2Vec, SentenceEncoder
from dist_rec.models.baselines.articles.lexical import Bm25, TfIdf
from dist_rec.models.baselines.articles.matchers import Drmm, Duet, MatchPyramid, MvLstm
from dist_rec.models.baselines.articles.neighbour_links import NeighbourLinks
from dist_rec.models.baselines.articles.wmd import Wmd
from dist_rec.models.baselines.items.autoencoders import AutoRec, Cdae, VaeCf
from dist_rec.models.baselines.items.cml import Cml
from dist_rec.models.baselines.items.gate import Gate
from dist_rec.models.baselines.items.item_item import Ease, EaseText, Rp3Beta
from dist_rec.models.baselines.items.personal_top import PersonalTop
from dist_rec.models.baselines.items.popular import Popular, RecentPopular
from dist_rec.models.baselines.items.sasrec import SasRec
from dist_rec.models.baselines.items.session_knn import SessionKnn
from dist_rec.models.baselines.items.tarmf import Tarmf
from dist_rec.models.baselines.items.tifu_knn import TifuKnn
from dist_rec.models.baselines.items.wrmf import Wrmf
from dist_rec.models.polar.model import Polar
from dist_rec.models.polar_hybrid.model import PolarHybrid
from dist_rec.models.tafa.model import Tafa
from dist_rec.models.tafa_next.model import TafaNext

MODELS: dict[str, type[Model]] = {
    "tafa_next": TafaNext,
    "tafa_rank": TafaNext,
    "polar_hybrid": PolarHybrid,
    "tafa": Tafa,
    "tafa_base": Tafa,
    "tafa_base_nce": Tafa,
    "tafa_base_review": Tafa,
    "tafa_base_nce_review": Tafa,
    "popular": Popular,
    "recent_popular": RecentPopular,
    "personal_top": PersonalTop,
    "tifu_knn": TifuKnn,
    "session_knn": SessionKnn,
    "sasrec": SasRec,
    "autorec": AutoRec,
    "cdae": Cdae,
    "vaecf": VaeCf,
    "cml": Cml,
    "wrmf": Wrmf,
    "tarmf": Tarmf,
    "gate": Gate,
    "ease": Ease,
    "ease_text": EaseText,
    "rp3beta": Rp3Beta,
    "polar": Polar,
    "polar_loc": Polar,
    "polar_glo": Polar,
    "tfidf": TfIdf,
    "bm25": Bm25,
    "neighbour_links": NeighbourLinks,
    "doc2vec": Doc2Vec,
    "wmd": Wmd,
    "mvlstm": MvLstm,
    "duet": Duet,
    "drmm": Drmm,
    "matchpyramid": MatchPyramid,
    "sentence_encoder": SentenceEncoder,
}


def model_class(name: str) -> type[Model]:
    if name not in MODELS:
        raise DistRecError(f"unknown model {name!r}; the nearest is {nearest(name, MODELS)!r}")
    return MODELS[name]
