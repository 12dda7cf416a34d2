import pytest
import torch
from fixtures import PARITY
from hypothesis import given
from hypothesis import strategies as st

from packlake import Bucket, PacklakeError, Tokens, pad, patchify, unpatchify
from packlake._plan.order.tokens import tokens_of


def test_open_soras_patches():
    video = torch.arange(60).reshape(2, 1, 5, 6)
    patches = patchify(video, PARITY["patchify"]["patch_size"], layout="TCHW")
    assert patches.shape == (12, 1, 2, 2) and patches.flatten(1).tolist() == PARITY["patchify"]["patches"]
    assert torch.equal(patchify(video.transpose(0, 1), 2, layout="CTHW"), patches)


@given(
    st.sampled_from(["CTHW", "TCHW", "CHW", "BCTHW", "BTCHW", "BCHW"]),
    st.fixed_dictionaries(dict.fromkeys("BCT", st.integers(1, 3)) | dict.fromkeys("HW", st.integers(3, 9))),
    st.integers(1, 3),
)
def test_patches_are_slices_and_go_back_exactly(layout, sides, size):
    tensor = torch.randn([sides[letter] for letter in layout], generator=torch.Generator().manual_seed(0)).bfloat16()
    height, width = sides["H"] // size * size, sides["W"] // size * size

    def piece(**where):
        return tensor[tuple(where.get(letter, slice(None)) for letter in layout)]

    naive = [
        [
            piece(B=b, T=t, H=slice(y, y + size), W=slice(x, x + size)).tolist()
            for t in range(sides["T"] if "T" in layout else 1)
            for y in range(0, height, size)
            for x in range(0, width, size)
        ]
        for b in range(sides["B"])
    ]
    patches = patchify(tensor, size, layout=layout)
    assert patches.tolist() == (naive if "B" in layout else naive[0]) and patches.dtype == torch.bfloat16
    assert torch.equal(unpatchify(patches, tensor.shape, layout=layout), tensor[..., :height, :width])
    assert patches.data_ptr() != tensor.data_ptr()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_videos_of_any_size_become_one_batch(device):
    videos = [torch.randn(4, *shape, device=device, requires_grad=True) for shape in [(1, 4, 6), (5, 8, 2), (3, 2, 2)]]
    patches, mask = pad(patchify(video, 2, layout="CTHW") for video in videos)
    assert (patches.shape, mask.shape, mask.dtype) == ((3, 20, 4, 2, 2), (3, 20), torch.bool)
    assert patches.device.type == mask.device.type == device
    if device == "cpu":
        assert mask.sum(1).tolist() == [6, 20, 3] and not patches[~mask].any()
        for video, own, real in zip(videos, patches, mask, strict=True):
            assert torch.equal(unpatchify(own[real], video.shape, layout="CTHW"), video)
        patches.sum().backward()
        assert all(video.grad.eq(1).all() for video in videos)


def test_empty_sequences_and_large_tokens_survive():
    padded, mask = pad([torch.zeros(0, dtype=torch.int64), torch.tensor([2**60 + 1])])
    assert (padded.tolist(), mask.tolist()) == ([[0], [2**60 + 1]], [[False], [True]])


VIDEO = torch.zeros(3, 5, 4, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: patchify(VIDEO, 2), "pass layout='CTHW' or 'TCHW' or 'BCHW'"),
        (lambda: patchify(VIDEO, 2, layout="BCTHW"), "not 'BCTHW'"),
        (lambda: patchify(VIDEO[0, 0], 2, layout="HW"), "none of the layouts"),
        (lambda: patchify(VIDEO, 5, layout="CTHW"), "does not fit into 4x4"),
        (lambda: patchify(VIDEO, (1, 2, 2), layout="CTHW"), "whole number"),
        (lambda: patchify(VIDEO.numpy(), 2, layout="CTHW"), "not ndarray"),
        (lambda: unpatchify(patchify(VIDEO, 2, layout="CTHW"), VIDEO.shape, layout="TCHW"), "Check shape and layout"),
        (lambda: unpatchify(torch.zeros(20, 12), VIDEO.shape, layout="CTHW"), "S, C, P, P"),
        (lambda: patchify(VIDEO, 2, layout="CTHW", patch_frames=0), "patch_frames"),
        (
            lambda: unpatchify(patchify(VIDEO, 2, layout="CTHW", patch_frames=2), VIDEO.shape, layout="CTHW"),
            "without patch_frames",
        ),
        (lambda: unpatchify(VIDEO, 4, layout="CTHW"), "video.shape"),
        (lambda: pad([]), "one or more"),
        (lambda: pad([VIDEO, VIDEO[:, :2]]), "patchify first"),
        (lambda: pad([VIDEO, VIDEO.half()]), "one type"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(PacklakeError, match=message):
        call()


@pytest.mark.parametrize("layout", ["CTHW", "TCHW"])
def test_a_list_becomes_one_sequence_and_a_list_again(layout):
    clips = [torch.rand(3, 2, 4, 6, requires_grad=True), torch.rand(3, 1, 5, 2)]
    clips = clips if layout == "CTHW" else [clip.transpose(0, 1) for clip in clips]
    patches, positions = patchify(clips, 2, layout=layout, positions=True)
    assert torch.equal(patches, torch.cat([patchify(clip, 2, layout=layout) for clip in clips]))
    assert positions[[0, 1, 3, 11, 12, 13]].tolist() == [
        [0, 0, 0],
        [0, 0, 1],
        [0, 1, 0],
        [1, 1, 2],
        [0, 0, 0],
        [0, 1, 0],
    ]
    again = unpatchify(patches, [clip.shape for clip in clips], layout=layout)
    assert torch.equal(again[0], clips[0]) and torch.equal(again[1], clips[1][..., :4, :]) and patches.requires_grad
    with pytest.raises(PacklakeError, match="14 patches together"):
        unpatchify(patches[1:], [clip.shape for clip in clips], layout=layout)
    with pytest.raises(PacklakeError, match="One sequence cannot hold"):
        patchify([clips[0], clips[1].half()], 2, layout=layout)
    with pytest.raises(PacklakeError, match="single samples"):
        patchify(clips, 2, layout="BCHW")


@pytest.mark.parametrize("span", [1, 2, 4])
def test_patches_that_span_frames_are_the_tokens_of_a_budget(span):
    clips = [torch.rand(3, 9, 4, 6), torch.rand(3, 1, 4, 2), torch.rand(3, 4, 2, 2)]
    patches, positions = patchify(clips, 2, layout="CTHW", patch_frames=span, positions=True)
    counts = [tokens_of(Tokens(99, patch=2, patch_frames=span), Bucket(*clip.shape[:0:-1])) for clip in clips]
    for clip, cut, places in zip(clips, patches.split(counts), positions.split(counts), strict=True):
        frames = [0] * (-clip.shape[1] % span) + list(range(clip.shape[1]))
        for patch, (group, row, column) in zip(cut, places.tolist(), strict=True):
            assert torch.equal(patch, clip[:, frames[group * span :][:span], 2 * row :, 2 * column :][..., :2, :2])
    again = unpatchify(patches, [clip.shape for clip in clips], layout="CTHW", patch_frames=span)
    assert all(map(torch.equal, again, clips))
    for tensor, layout in ((clips[0].transpose(0, 1)[None], "BTCHW"), (clips[1][:, 0], "CHW")):
        cut = patchify(tensor, 2, layout=layout, patch_frames=span)
        assert torch.equal(cut.squeeze(0), patches.split(counts)[layout == "CHW"])
        assert torch.equal(unpatchify(cut, tensor.shape, layout=layout, patch_frames=span), tensor)
