"""shardrec's Python API: train and call models in this process, and write plug-ins.

    result = shardrec.train({"name": "shop", "task": "retrieval", ...}, data=frame)
    shardrec.load("shop").recommend(user="17850", k=5)

Each name is imported when it is first used, so that `import shardrec` does not wait for torch.
"""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recommender.config.section import Section as Options
    from recommender.errors import InputError, ShardrecError
    from recommender.features.plugin import Feature
    from recommender.models.blend.plugin import CandidateSource, TrainingData
    from recommender.models.ranking.networks import RankingNetwork
    from recommender.models.ranking.shape import NetworkShape
    from recommender.models.sequence.network import SequenceNetwork, SequenceShape
    from recommender.store.result import Result
    from shardrec.jobs import train
    from shardrec.model import Model, load

__all__ = [
    "CandidateSource",
    "Feature",
    "InputError",
    "Model",
    "NetworkShape",
    "Options",
    "RankingNetwork",
    "Result",
    "SequenceNetwork",
    "SequenceShape",
    "ShardrecError",
    "TrainingData",
    "load",
    "train",
]

_NAMES = {
    "recommender.config.section": ["Options"],
    "recommender.errors": ["InputError", "ShardrecError"],
    "recommender.features.plugin": ["Feature"],
    "recommender.models.blend.plugin": ["CandidateSource", "TrainingData"],
    "recommender.models.ranking.networks": ["RankingNetwork"],
    "recommender.models.ranking.shape": ["NetworkShape"],
    "recommender.models.sequence.network": ["SequenceNetwork", "SequenceShape"],
    "recommender.store.result": ["Result"],
    "shardrec.jobs": ["train"],
    "shardrec.model": ["Model", "load"],
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES.items():
        if name in names:
            return getattr(import_module(module), "Section" if name == "Options" else name)
    raise AttributeError(f"module 'shardrec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def _require_own_packages() -> None:
    """Raise ImportError if another module shadows one of shardrec's packages.

    The packages have common names, and Python looks in a script's own folder first.
    """
    root = Path(__file__).resolve().parent.parent
    for name in ("embeddings", "recommender", "service", "training"):
        found = find_spec(name)
        if found and found.origin and Path(found.origin).resolve() != root / name / "__init__.py":
            path = Path(found.origin)
            raise ImportError(
                f"{path.parent if path.stem == '__init__' else path} hides the package {name!r}, "
                "which is a part of shardrec. Rename it, or run from another folder."
            )


_require_own_packages()
