"""A small GPTModel that has the same weights under any parallelism, and a record of what it is given."""

import functools
import re
import zlib
from dataclasses import dataclass, field

import no_gpu
import torch
from megatron.core import mpu
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import unwrap_model
from training_data import tokenized_chats

SEQ_LENGTH, VOCABULARY = 128, 512
SIZES = {"num_layers": 4, "hidden_size": 32, "num_attention_heads": 2, "ffn_hidden_size": 64}


def set_weights(model):
    """Each parameter is drawn whole from a seed of its name, and this rank keeps its slice."""
    ranks, rank = model.pg_collection.tp.size(), model.pg_collection.tp.rank()
    layers = model.decoder.layers
    for name, parameter in model.named_parameters():
        whole_name = re.sub(r"(?<=layers\.)\d+", lambda index: str(layers[int(index[0])].layer_number), name)
        shape, is_split = list(parameter.shape), getattr(parameter, "tensor_model_parallel", False)
        if is_split:
            shape[parameter.partition_dim] *= ranks
        whole = 0.3 * torch.randn(
            shape, generator=torch.Generator().manual_seed(zlib.crc32(whole_name.encode()))
        )
        whole += "norm.weight" in name
        parameter.data.copy_(whole.chunk(ranks, parameter.partition_dim)[rank] if is_split else whole)


def losses_alone(folder):
    """By key, the loss of each trained token of a chat that runs by itself, without any of our code."""
    no_gpu.install()
    mpu.initialize_model_parallel()
    config = TransformerConfig(**SIZES, use_cpu_initialization=True)
    model = GPTModel(
        config, get_gpt_layer_local_spec(), VOCABULARY, SEQ_LENGTH, position_embedding_type="rope"
    )
    set_weights(model.eval())
    losses = {}
    for key, (ids, trained) in tokenized_chats(folder).items():
        row = torch.tensor([ids])
        losses[key] = model(row[:, :-1], None, None, labels=row[:, 1:])[0, -trained:].tolist()
    return losses


@dataclass
class Record:
    """What one rank saw. Only the ranks that compute a loss note their micro-batches."""

    #: Each micro-batch's sample keys, and the losses of its trained tokens.
    training: list = field(default_factory=list)
    evaluation: list = field(default_factory=list)
    #: What the trainer itself reports, for each step and each evaluation.
    step_losses: list = field(default_factory=list)
    evaluation_losses: list = field(default_factory=list)

    def watching(self, forward_step, *, is_fresh):
        """`forward_step`, whose last two arguments are the iterator and the model, with notes taken."""
        prepared = set()

        @functools.wraps(forward_step)
        def step(*arguments):
            *state, iterator, model = arguments
            if is_fresh and model not in prepared:
                prepared.add(model)
                set_weights(unwrap_model(model))
            keys = []

            def batches():
                batch = next(iterator)
                keys.append(batch.sample_keys)
                yield batch

            losses, loss_function = forward_step(*state, batches(), model)
            if keys and unwrap_model(model).post_process:
                trained = losses.flatten()[loss_function.args[0].flatten() > 0].tolist()
                (self.training if model.training else self.evaluation).append((keys[0], trained))
            return losses, loss_function

        return step

    @staticmethod
    def note_losses(module, name, losses):
        """The first result of both `train_step` and `evaluate` holds the loss that they report."""
        function = getattr(module, name)

        def noting(*arguments, **options):
            result = function(*arguments, **options)
            losses.extend(float(loss) for key, loss in result[0].items() if key == "lm loss")
            return result

        setattr(module, name, noting)
