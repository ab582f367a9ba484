"""The features that an engine has, in the order in which the runner calls them."""

from cbjax.execution.features.adapters import AdapterStacks
from cbjax.execution.features.draft_layer import DraftLayer
from cbjax.execution.features.feature import Feature
from cbjax.execution.features.history import History
from cbjax.execution.features.images import Images
from cbjax.execution.features.masks import Masks
from cbjax.execution.features.model_args import ModelArgTables
from cbjax.execution.features.penalties import Penalties
from cbjax.execution.features.pooling import Pooling
from cbjax.execution.features.prompt_logprobs import PromptLogprobs
from cbjax.execution.features.recurrent import Recurrent
from cbjax.execution.features.routed_experts import RoutedExperts
from cbjax.execution.features.swap import Swap
from cbjax.models.config import DecoderConfig
from cbjax.planning.plan import Plan


def features_of(plan: Plan, config: DecoderConfig) -> list[Feature]:
    """Builds the features that a plan and a model call for."""
    is_used: dict[type[Feature], bool] = {
        Penalties: plan.has_token_tables,
        Masks: plan.has_token_tables,
        ModelArgTables: bool(plan.config.model_args or plan.adapter_rooms),
        AdapterStacks: bool(plan.adapter_rooms),
        History: bool(plan.config.logits_processors),
        Images: plan.images is not None,
        Recurrent: bool(config.recurrences),
        PromptLogprobs: config.generates,
        Pooling: True,
        RoutedExperts: bool(config.mixtures),
        DraftLayer: plan.config.speculation == "mtp",
        Swap: plan.swap is not None,
    }
    return [feature(plan, config) for feature, used in is_used.items() if used]
