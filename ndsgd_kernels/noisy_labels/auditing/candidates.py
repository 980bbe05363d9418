"""The classes that each row may belong to, and sums of beliefs about them.

Tensors here keep the rows on the last axis, because torch reduces slowly over a short last axis.
Beliefs are [F, M, N]: for each of F folds, the probability of each of a row's M candidates.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# Up to this many classes, dense products beat the sparse ones over a shortlist.
MOST_DENSE_CLASSES = 32
SHORTLIST = 7
CHUNK = 4096


class AllClasses:
    """Every one of the K classes is a candidate for every row, so M = K.

    `classes` [M, N] names each candidate, and `log_sizes` [M, N] is the log of how many classes
    it stands for. `blind` [M, 1] marks the candidates that were chosen without the row's label.
    """

    def __init__(self, count: int, neighbours: Tensor) -> None:
        self.count, self.neighbours = count, neighbours
        self.classes = torch.arange(count)[:, None].expand(-1, len(neighbours))
        self.log_sizes = torch.zeros((), dtype=torch.float32).expand_as(self.classes)
        self.blind = torch.ones(count, 1, dtype=torch.bool)

    def pairs(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The pairs that occur, as class · K + label, and each candidate's place [M, N] in them."""
        return torch.arange(self.count**2), self.classes * self.count + labels

    def lookup(self, table: Tensor) -> Tensor:
        """Each candidate's entry in a `table` [..., K], broadcastable to [..., M, N]."""
        return table[..., None]

    def select(self, scores: Tensor) -> Tensor:
        """Each candidate's entry [M, N] in its row of `scores` [N, K]."""
        return scores.T

    def votes(self, beliefs: Tensor, weights: Tensor) -> Tensor:
        """The sum [F, M, N] of the neighbours' beliefs in each candidate, by `weights` [N, k]."""
        table = beliefs.flatten(0, 1).T.contiguous()
        sums = F.embedding_bag(self.neighbours, table, mode="sum", per_sample_weights=weights)
        return sums.T.contiguous().view_as(beliefs)

    def totals(self, beliefs: Tensor) -> Tensor:
        """How many rows [F, K] are believed to be in each class."""
        return beliefs.sum(2)

    def class_sums(self, beliefs: Tensor, points: Tensor) -> Tensor:
        """The sum [F, K, D] of the `points` [N, D] that are believed to be in each class."""
        return beliefs @ points

    def products(self, directions: Tensor, points: Tensor) -> Tensor:
        """Each point's products [F, M, N] with its candidates' `directions` [F, K, D]."""
        return (directions.flatten(0, 1) @ points.T).view(*directions.shape[:2], -1)


class Shortlists(AllClasses):
    """A few candidates for each row, so that neither time nor memory grows with N · K.

    They are the best supported of the `proposals` [N, P], in which -1 proposes nothing. The first
    place is kept for the row's label, should it not be among them. The last candidate stands for
    all other classes. It is numbered K, and so is any unused place.
    """

    def __init__(
        self, count: int, neighbours: Tensor, labels: Tensor, proposals: Tensor, support: Tensor
    ) -> None:
        self.count, self.neighbours = count, neighbours
        chunks = zip(proposals.split(CHUNK), support.split(CHUNK), strict=True)
        listed = torch.cat([_best_supported(*chunk) for chunk in chunks])
        own = labels[:, None]
        listed = torch.cat([own.masked_fill((listed == own).any(1, keepdim=True), -1), listed], 1)
        self.classes = F.pad(listed.where(listed >= 0, count), (0, 1), value=count).T.contiguous()
        self.log_sizes = torch.where(self.classes < count, 0, -torch.inf).float()
        self.blind = torch.arange(len(self.classes))[:, None] > 0
        self.log_sizes[-1] = (count - (listed >= 0).sum(1)).log()

        # One link for each candidate that a row shares with a neighbour, ordered by row.
        rows, width = len(listed), len(self.classes)
        links = []
        for start in range(0, rows, CHUNK):
            own, others = listed[start : start + CHUNK], neighbours[start : start + CHUNK]
            theirs = listed[others].int()
            shared = own.where(own >= 0, -2).int()[:, :, None, None] == theirs[:, None]
            row, place, rank, their_place = shared.nonzero().T
            sizes = torch.bincount(row * width + place, minlength=len(own) * width)
            edges = (row + start) * others.shape[1] + rank
            links.append((sizes, edges.int(), (others[row, rank] * width + their_place).int()))
        sizes, self._edges, self._sources = (torch.cat(part) for part in zip(*links, strict=True))
        self._offsets = (sizes.cumsum(0) - sizes).int()

        by_class, order = self.classes.flatten().sort(stable=True)
        self._members = order[by_class < count]
        self._class_offsets = torch.searchsorted(by_class, torch.arange(count))

    def pairs(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        return (self.classes * self.count + labels).unique(return_inverse=True)

    def lookup(self, table: Tensor) -> Tensor:
        return F.pad(table, (0, 1))[..., self.classes]

    def select(self, scores: Tensor) -> Tensor:
        return scores.T.gather(0, self.classes % self.count) * (self.classes < self.count)

    def votes(self, beliefs: Tensor, weights: Tensor) -> Tensor:
        table = beliefs.permute(2, 1, 0).flatten(0, 1)
        weights = weights.flatten().index_select(0, self._edges)
        sums = F.embedding_bag(
            self._sources, table, self._offsets, mode="sum", per_sample_weights=weights
        )
        return sums.view(*reversed(beliefs.shape)).permute(2, 1, 0).contiguous()

    def totals(self, beliefs: Tensor) -> Tensor:
        totals = beliefs.new_zeros(len(beliefs), self.count + 1)
        return totals.index_add_(1, self.classes.flatten(), beliefs.flatten(1))[:, :-1]

    def class_sums(self, beliefs: Tensor, points: Tensor) -> Tensor:
        rows = self._members % len(points)
        return torch.stack(
            [
                F.embedding_bag(rows, points, self._class_offsets, mode="sum", per_sample_weights=w)
                for w in beliefs.flatten(1)[:, self._members]
            ]
        )

    def products(self, directions: Tensor, points: Tensor) -> Tensor:
        # One product for each class, with the rows that list it.
        members = (self._members % len(points)).tensor_split(self._class_offsets[1:])
        found = [
            own @ points.index_select(0, rows).T
            for own, rows in zip(directions.unbind(1), members, strict=True)
        ]
        products = points.new_zeros(len(directions), self.classes.numel())
        products.index_copy_(1, self._members, torch.cat(found, 1))
        return products.view(-1, *self.classes.shape)


def _best_supported(proposals: Tensor, support: Tensor) -> Tensor:
    """The distinct `proposals` [N, P] with the largest sums of `support`, padded with -1."""
    proposals, order = proposals.sort(1)
    is_new = F.pad(proposals.diff(dim=1) != 0, (1, 0))
    run = is_new.cumsum(1)
    distinct = torch.full_like(proposals, -1).scatter_(1, run, proposals)
    sums = torch.zeros_like(support).scatter_add_(1, run, support.gather(1, order))
    best = sums.masked_fill(distinct < 0, -1).topk(min(SHORTLIST, sums.shape[1])).indices
    return distinct.gather(1, best)
