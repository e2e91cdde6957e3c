"""Other ways to cache a dataset. Each gives a private copy of `source[index]`."""

import copy
import pickle

import lmdb


class DictWithCopy:
    def __init__(self, source):
        self.samples = {index: source[index] for index in range(len(source))}

    def __getitem__(self, index):
        return copy.deepcopy(self.samples[index])


class PickleInLmdb:
    def __init__(self, source, path):
        self.environment = lmdb.open(str(path), map_size=1 << 40, sync=False, lock=False)
        with self.environment.begin(write=True) as transaction:
            for index in range(len(source)):
                transaction.put(b"%d" % index, pickle.dumps(source[index], protocol=5))

    def __getitem__(self, index):
        with self.environment.begin(buffers=True) as transaction:
            return pickle.loads(transaction.get(b"%d" % index))


def make_monai_cache(name, source, **kwargs):
    import monai.data
    from monai.transforms import Compose, Transform

    class Load(Transform):
        def __call__(self, item):
            return source[item["index"]]

    # A step that is no MONAI Transform counts as random, so MONAI copies the cached sample before it.
    steps = Compose([Load(), _return_unchanged], map_items=False)
    return getattr(monai.data, name)([{"index": index} for index in range(len(source))], steps, **kwargs)


def _return_unchanged(sample):
    return sample
