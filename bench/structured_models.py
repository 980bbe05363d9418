"""Models whose parameters are not plain layers' weights, or whose steps are all host time.

Each builder gives a model, and a function from the model to its loss on one batch.
"""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune, rnn

from bench import step_models
from bench.step_models import classifying, images, tokens


class Wrapped(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, *inputs):
        return self.function(self.parts, *inputs)


def narrow_vit():
    import transformers as hf

    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.ViTConfig(**sizes, num_hidden_layers=12, image_size=32, patch_size=8, num_labels=10)
    model = step_models.Logits(hf.ViTForImageClassification(config))
    return classifying(model, images(8, 3, 32, 32))


def llama(width, depth, vocabulary, **options):
    import transformers as hf

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": depth}
    heads = max(2, width // 64)
    config = hf.LlamaConfig(
        **sizes, num_attention_heads=heads, vocab_size=vocabulary, use_cache=False, **options
    )
    return hf.LlamaForCausalLM(config)


def narrow_llama():
    return classifying(step_models.Logits(llama(16, 12, 100)), tokens(8, 16, 100))


def cosine_head():
    def forward(parts, x):
        return 30 * F.linear(F.normalize(parts["body"](x)), F.normalize(parts["head"].weight))

    body = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512))
    model = Wrapped(forward, body=body, head=nn.Linear(512, 10_000, bias=False))
    return classifying(model, images(128, 512, classes=10_000))


def weight_norm():
    model, loss = step_models.mlp()
    for layer in model[::2]:
        parametrizations.weight_norm(layer)
    return model, loss


def pruned():
    model, loss = step_models.mlp()
    for layer in model[::2]:
        prune.l1_unstructured(layer, "weight", 0.5)
    return model, loss


def lstm():
    def forward(parts, ids):
        return parts["head"](parts["lstm"](parts["table"](ids))[0][:, -1])

    layers = nn.LSTM(256, 256, 2, batch_first=True)
    model = Wrapped(forward, table=nn.Embedding(10_000, 256), lstm=layers, head=nn.Linear(256, 10))
    return classifying(model, (tokens(32, 64, 10_000)[0], torch.randint(10, (32,))))


def packed_bilstm():
    def forward(parts, ids, lengths):
        packed = rnn.pack_padded_sequence(parts["table"](ids), lengths, True, False)
        return parts["head"](rnn.pad_packed_sequence(parts["lstm"](packed)[0], True)[0].amax(1))

    layers = nn.LSTM(128, 128, bidirectional=True)
    model = Wrapped(forward, table=nn.Embedding(10_000, 128), lstm=layers, head=nn.Linear(256, 10))
    ids, y = tokens(32, 64, 10_000)[0], torch.randint(10, (32,))
    draw = _in_turn([torch.randint(8, 65, (32,)) for _ in range(64)])
    return model, lambda net: F.cross_entropy(net(ids, draw(net)), y)


def _in_turn(batches):
    """Each model goes through the same batches, none of which it has just seen."""
    steps = {}

    def draw(model):
        steps[id(model)] = steps.get(id(model), -1) + 1
        return batches[steps[id(model)] % len(batches)]

    return draw


def trl_fused_loss(lora=False):
    import peft
    from trl.trainer.utils import add_fused_lm_head

    model = llama(256, 4, 32_000)
    add_fused_lm_head(model)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    ids = tokens(8, 128, 32_000)[0]
    return model, lambda net: net(input_ids=ids, labels=ids, fused_lm_head=True).loss


def trl_fused_loss_lora():
    return trl_fused_loss(lora=True)


def _graph(nodes, features, edges):
    from torch_geometric.data import Data

    edge_index = torch.randint(nodes, (2, edges))
    return Data(torch.randn(nodes, features), edge_index, y=torch.randint(7, (1,)))


def graph_classification():
    import torch_geometric as pyg

    def forward(parts, batch):
        return parts["head"](
            pyg.nn.global_mean_pool(parts["gin"](batch.x, batch.edge_index), batch.batch)
        )

    sizes = torch.randint(10, 60, (32, 128)).tolist()
    graphs = ([_graph(n, 32, 4 * n) for n in each] for each in sizes)
    draw = _in_turn(list(map(pyg.data.Batch.from_data_list, graphs)))
    model = Wrapped(forward, gin=pyg.nn.GIN(32, 128, 3), head=nn.Linear(128, 7))
    return model, lambda net: F.cross_entropy(net(batch := draw(net)), batch.y)


def node_classification():
    """The sizes of Cora, with its 140 labelled nodes."""
    import torch_geometric as pyg

    graph, y = _graph(2708, 1433, 10_556), torch.randint(7, (140,))
    model = pyg.nn.GCN(1433, 16, 2, 7)
    return model, lambda net: F.cross_entropy(net(graph.x, graph.edge_index)[:140], y)


def bilinear():
    def forward(parts, x):
        return parts["pair"](*parts["body"](x).relu().chunk(2, 1))

    model = Wrapped(forward, body=nn.Linear(784, 256), pair=nn.Bilinear(128, 128, 64))
    return classifying(model, images(128, 784))


def clip():
    import transformers as hf

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2}
    text = sizes | {
        "num_hidden_layers": 3,
        "vocab_size": 5000,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    vision = sizes | {"num_hidden_layers": 3, "image_size": 64, "patch_size": 16}
    model = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=128))
    ids, pixels, y = tokens(64, 16, 5000)[0], torch.randn(64, 3, 64, 64), torch.arange(64)

    def loss(net):
        pairs = net(ids, pixels).logits_per_image
        return (F.cross_entropy(pairs, y) + F.cross_entropy(pairs.T, y)) / 2

    return model, loss


def embedding_bag():
    model = nn.Sequential(
        nn.EmbeddingBag(50_000, 128), nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    return classifying(model, (tokens(256, 100, 50_000)[0], torch.randint(10, (256,))))


def nfnet():
    import timm

    return classifying(timm.create_model("nf_resnet26", num_classes=10), images(16, 3, 96, 96))


def vit_bfloat16():
    return step_models.in_bfloat16(*step_models.vit())


STRUCTURED = [
    *(narrow_vit, narrow_llama, cosine_head, weight_norm, pruned, lstm, packed_bilstm),
    *(trl_fused_loss, trl_fused_loss_lora, graph_classification, bilinear, clip, embedding_bag),
    *(nfnet, vit_bfloat16),
]
