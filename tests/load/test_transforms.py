import numpy as np
import pytest
import torch
from batches import plain
from torchvision import transforms as v1
from torchvision.transforms import v2

from packlake import Dataset, Loader, PacklakeError

AUGMENT = v2.Compose(
    [v2.ColorJitter(0.5, 0.5), v2.RandomErasing(value="random"), v2.TrivialAugmentWide(), v1.RandomRotation(20)]
)


def augment(sample, rng):
    drawn = torch.cat([torch.rand(1), torch.randn_like(torch.empty(1)), torch.distributions.Beta(2.0, 3.0).sample([1])])
    return sample | {"pixels": AUGMENT(sample["pixels"]), "drawn": drawn}


def dataset(photos, transform=augment, **options):
    return Dataset(photos.select("n < 8"), size=16, batch_size=2, transform=transform, **options)


def test_torchs_draws_belong_to_the_sample_and_leave_the_models_generator_alone(photos):
    models = torch.get_rng_state()
    loader = Loader(dataset(photos), epochs=2, threads=3)
    batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    assert torch.equal(models, torch.get_rng_state())
    assert len(set(torch.cat([batch["drawn"] for batch in batches]).flatten().tolist())) == 2 * 8 * 3
    torch.rand(1)
    resumed = Loader(dataset(photos), epochs=2, processes=1)
    resumed.load_state_dict(states[2])
    assert plain(list(resumed)) == plain(list(batches[3:]))
    assert plain(list(dataset(photos, rank=1, world_size=2))) == plain(list(batches[1:4:2]))


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_loader_processes_do_not_repeat_numpys_global_draws(photos):
    def draw(sample, rng):
        return sample | {"drawn": torch.tensor(np.random.rand(), dtype=torch.float64)}

    np.random.rand()  # the generator exists before the fork
    loader = Loader(dataset(photos, draw), processes=2)
    assert len(set(torch.cat([batch["drawn"] for _ in range(2) for batch in loader]).tolist())) == 2 * 8


def test_a_generator_of_the_users_own_is_kept(photos):
    def own(sample, rng):
        return sample | {"drawn": torch.rand((), generator=torch.Generator().manual_seed(1))}

    assert next(iter(dataset(photos, own)))["drawn"][0] == torch.rand((), generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda pixels: torch.manual_seed(1), "torch.manual_seed"),
        (lambda pixels: torch.set_rng_state(torch.get_rng_state()), "torch.set_rng_state"),
        (v1.RandomChoice([v1.RandomInvert()]), "from torchvision.transforms.v2"),
    ],
)
def test_what_cannot_be_seeded_for_one_sample_is_refused(photos, action, message):
    with pytest.raises(PacklakeError, match=message):
        list(Loader(dataset(photos, lambda sample, rng: (action(sample["pixels"]), sample)[1])))


def test_a_filter_that_returns_none_is_an_error(photos):
    with pytest.raises(PacklakeError, match=r'None for the sample "photos/003.jpg".*SQL'):
        list(Loader(dataset(photos, lambda sample, rng: None if "003" in sample["id"] else sample)))
