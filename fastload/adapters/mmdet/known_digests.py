"""The syntax digests of the functions that the faster equivalents replace.

They are those of mmdet 3.3.0 with mmcv 2.1.0 and 2.0.1, onedl-mmdetection 3.5.1 with onedl-mmcv 2.3.6, and
mmdet 2.28.2 with mmcv 1.7.2. To support another release, compare each function that `find_step_edits`
reports with its equivalent, and add the reported digest if their results are equal for every input.
"""

__all__ = ["KNOWN_CLASS_DIGESTS", "KNOWN_DIGESTS"]

KNOWN_DIGESTS: dict[str, tuple[str, ...]] = {
    "BitmapMasks.__getitem__": ("da3cf20df0603ee0",),
    "BitmapMasks.__init__": ("6315f819f1767123", "9ed14726c576a0e0"),
    "BitmapMasks.__len__": ("ee32472171791a60",),
    "BitmapMasks.areas": ("ad21636620498104",),
    "BitmapMasks.cat": ("c65be1bcbb997250",),
    "BitmapMasks.crop": ("3fdaabcbe2fed12f",),
    "BitmapMasks.crop_and_resize": ("c3211dfe2a9054e0",),
    "BitmapMasks.expand": ("a60560ee8026e4d8",),
    "BitmapMasks.flip": ("83f201de3c00b262",),
    "BitmapMasks.get_bboxes": ("0640c7492b39d7ea", "122315ed33cd4337"),
    "BitmapMasks.pad": ("77a68465347c0d5c",),
    "BitmapMasks.rescale": ("479d711a25d5df5a",),
    "BitmapMasks.resize": ("2ae931ba1fa50328",),
    "BitmapMasks.to_tensor": ("e7d2fc973bfdb2fb",),
    "HorizontalBoxes.from_instance_masks": ("8440500fd7a20530",),
    "LoadAnnotations.__call__": ("864f972ada1717d9", "c4549e8a7b828a6a"),
    "LoadAnnotations._load_bboxes": ("a7d1c76229054b24", "d09526b306d57488"),
    "LoadAnnotations._load_labels": ("3e078d12ba3c7d45", "ea57ba5514718a81"),
    "LoadAnnotations._load_masks": ("bbc21dd086fc9ca9", "47fa4d1b78f1c7fe"),
    "LoadAnnotations._load_seg_map": ("940ef4080ed078c0",),
    "LoadAnnotations._load_semantic_seg": ("b3db6fc32199dc32",),
    "LoadAnnotations._poly2mask": ("40e7a5c72ecf0018", "441267fb28bc44cb"),
    "LoadAnnotations._process_masks": ("b05bdba362186745",),
    "LoadAnnotations.transform": ("b76e3ca47def48de",),
    "PackDetInputs.__call__": ("864f972ada1717d9",),
    "PackDetInputs.transform": ("c4f1b3487a12f7a4",),
    "YOLOXHSVRandomAug.__call__": ("864f972ada1717d9",),
    "YOLOXHSVRandomAug._get_hsv_gains": ("cda402c8e266872c",),
    "YOLOXHSVRandomAug.transform": ("3edb7bca1725369b",),
    "mmcv.image.geometric.imresize": ("315bfdadcbdbfea6",),
    "mmcv.image.geometric.rescale_size": ("cf8827a17f3cd7a3", "ac08b16c9f480e1a"),
    "mmcv.imflip": ("1f3ca358ac1f33c6",),
    "mmcv.impad": ("dbabeae46fa2f9e6",),
    "mmcv.imrescale": ("d8907c30a5894192", "cb95e81d3d37f2e0"),
    "mmcv.imresize": ("315bfdadcbdbfea6",),
    "mmcv.rescale_size": ("cf8827a17f3cd7a3", "ac08b16c9f480e1a"),
    "mmcv.to_tensor": ("15c47d7667691b5b",),
}

# The results of `fused.support.digest_class`. Add one only after test_hook_fused.py passes with it.
KNOWN_CLASS_DIGESTS: dict[str, tuple[str, ...]] = {
    "mmcv.transforms.loading.LoadImageFromFile": ("97abead59bcd2b67",),
    "mmcv.transforms.processing.RandomChoiceResize": ("10bb3b298021c8e1",),
    "mmcv.transforms.processing.RandomResize": ("dc1f50d894a4cafd",),
    "mmcv.transforms.wrappers.Compose": ("fe0139209646a0dc",),
    "mmcv.transforms.wrappers.RandomApply": ("77d5a580983a9ad6",),
    "mmcv.transforms.wrappers.RandomChoice": ("4e88163baab528e9",),
    "mmdet.datasets.dataset_wrappers.MultiImageMixDataset": ("216ccf3122cf33cf",),
    "mmdet.datasets.transforms.formatting.PackDetInputs": ("faf63cfbd7237fd1",),
    "mmdet.datasets.transforms.loading.FilterAnnotations": ("2bd7c2beb0152326",),
    "mmdet.datasets.transforms.loading.LoadAnnotations": ("9c5cf81578dd4732",),
    "mmdet.datasets.transforms.transforms.CachedMixUp": ("d44b61b59026970f",),
    "mmdet.datasets.transforms.transforms.CachedMosaic": ("6d85e76145461975", "aa25322ba2b05f0c"),
    "mmdet.datasets.transforms.transforms.Expand": ("036dd3e50614a870",),
    "mmdet.datasets.transforms.transforms.MinIoURandomCrop": ("b527b5d52e254806",),
    "mmdet.datasets.transforms.transforms.MixUp": ("88c518149c4e908f",),
    "mmdet.datasets.transforms.transforms.Mosaic": ("7b70bd4b5f51575e",),
    "mmdet.datasets.transforms.transforms.Pad": ("69deff9a0c239a56",),
    "mmdet.datasets.transforms.transforms.PhotoMetricDistortion": ("dc480d4162ed59ed", "434757c05dde0f8e"),
    "mmdet.datasets.transforms.transforms.RandomAffine": ("84ab6a080355503d",),
    "mmdet.datasets.transforms.transforms.RandomCrop": ("8331fc6cddb8031f",),
    "mmdet.datasets.transforms.transforms.RandomFlip": ("7017f02713a7dc4c",),
    "mmdet.datasets.transforms.transforms.Resize": ("8fbf46302034b0c4",),
    "mmdet.datasets.transforms.transforms.YOLOXHSVRandomAug": ("5803adfda027275c",),
    "mmdet.structures.mask.structures.PolygonMasks": ("b161700612581ab5", "2432ab4a069869ac"),
}
