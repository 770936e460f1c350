import torch

from qtrain.ops.documents import Documents
from qtrain.ops.prefixes import find_originals, is_original
from support.properties import for_any, st

TEXTS = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=6), min_size=2, max_size=8)


@for_any(texts=TEXTS, filler=st.integers(0, 9))
def test_a_row_has_each_prefix_once_and_gives_the_documents_back(texts, filler):
    prefixes = [tuple(text[: end + 1]) for text in texts for end in range(len(text))]
    tokens, sizes = torch.tensor([prefix[-1] for prefix in prefixes]), list(map(len, texts))
    originals = find_originals(tokens[:, None], sizes)
    assert [prefixes[index] for index in originals] == prefixes
    own = is_original(originals)
    assert own.sum() == len(set(prefixes))

    row = torch.cat([tokens[own], torch.arange(filler)])[None]
    documents = Documents.in_a_bucket(sizes, originals, row.shape[1], row.device)
    whole = documents.whole(row)
    assert torch.equal(whole[0, : len(tokens)], tokens) and torch.equal(documents.own(whole), row)
    own_sizes, whole_sizes = documents.prefixes.cu_seqlens.diff(), documents.cu_seqlens.diff()
    assert own_sizes.sum() == row.shape[1] and whole_sizes.sum() == whole.shape[1]
    assert (own_sizes <= whole_sizes).all() and whole_sizes.max() <= documents.max_seqlen
