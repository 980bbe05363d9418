"""PyTorch Geometric: a sample is a graph of a batch, or a node of one graph."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ndsgd_kernels as nk
from tests.clipping import truth, zoo

pyg = pytest.importorskip("torch_geometric")

LAYERS = {
    "GCN": lambda: pyg.nn.GCNConv(4, 4),
    "GAT": lambda: pyg.nn.GATConv(4, 2, heads=2),
    "GIN": lambda: pyg.nn.GINConv(nn.Linear(4, 4), train_eps=True),
    "SAGE": lambda: pyg.nn.SAGEConv(4, 4, aggr="max"),
}


def graph(nodes):
    edges = torch.randint(nodes, (2, 2 * nodes))
    return pyg.data.Data(torch.randn(nodes, 4).double(), edges, y=torch.randint(3, (1,)))


class Network(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.second, self.head = LAYERS[layer](), LAYERS[layer](), nn.Linear(8, 3)
        self.double()

    def nodes(self, x, edges):
        return self.second(self.first(x, edges).tanh(), edges)

    def forward(self, x, edge_index=None, batch=None):
        if edge_index is None:
            x, edge_index, batch = x.x, x.edge_index, x.batch
        h = self.nodes(x, edge_index)
        pools = pyg.nn.global_mean_pool, pyg.nn.global_max_pool
        return self.head(torch.cat([pool(h, batch) for pool in pools], 1))


@pytest.mark.parametrize("sizes", [(3, 7, 1, 20), (4, 4, 4, 4)])
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_graph_classification(layer, whole, sizes):
    model, graphs = Network(layer), list(map(graph, sizes))
    grads = truth.gradients_of(model, [F.cross_entropy(model(g), g.y) for g in graphs])
    batch = pyg.data.Batch.from_data_list(graphs)
    inputs = [batch] if whole else [batch.x, batch.edge_index, batch.batch]
    clipper = truth.check_backward(model, grads, lambda _: F.cross_entropy(model(*inputs), batch.y))
    assert not any("general" in rule for rule in clipper.report().values())


def test_graphs_that_nothing_states_are_refused():
    model = Network("GIN")
    model.forward = lambda x, edges, ids, forward=model.forward: forward(x, edges, ids)
    batch = pyg.data.Batch.from_data_list([graph(3), graph(5)])
    truth.attached(model)
    with pytest.raises(nk.ClippingError, match="owners=ids"):
        F.cross_entropy(model(batch.x, batch.edge_index, batch.batch), batch.y).backward()


@pytest.mark.parametrize("layer", ["GCN", "SAGE"])
def test_node_classification_is_exact_and_says_that_it_is_slow(layer):
    model, data = zoo.Bare(lambda m, *a: m.net.nodes(*a), net=Network(layer)), graph(120)
    labelled = torch.arange(120) % 3 > 0

    def losses(net):
        return net(data.x, data.edge_index).square().sum(1) * labelled

    grads = truth.gradients_of(model, losses(model))
    _, clipper = truth.attached(model, 0.5)
    with pytest.warns(UserWarning, match=r"net\.\S+ takes the general rule.*subgraphs"):
        losses(model).mean().backward()
    torch.testing.assert_close(clipper.norms, truth.norms_of(grads))
    truth.assert_gradients(model, truth.clipped_mean(grads, 0.5))
