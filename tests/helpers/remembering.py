"""Work that hundreds of smoke runs would repeat on the same input, and that is done once for all of them.

The commands that tests start as processes go without this.
"""

import hashlib

import numpy as np
from hydra._internal.config_loader_impl import ConfigLoaderImpl

from lmtrain.config.overrides import CONF, groups
from lmtrain.kline import tokenizer_module

FEW_WINDOWS = 5000


def remember_lists_of_configs(patch):
    """Which files make up a run depends only on the groups that it chooses, unless it brings configs of its own."""
    compute, known, group_names = ConfigLoaderImpl.compute_defaults_list, {}, {*groups()}

    def compute_once(loader, root, overrides, mode):
        names = [override.partition("=")[0].lstrip("+~") for override in overrides]
        folders = {source.path for source in loader.get_sources() if source.scheme() == "file"}
        if folders != {str(CONF)} or any(name.startswith("hydra") for name in names):
            return compute(loader, root, overrides, mode)
        choices = tuple(override for name, override in zip(names, overrides, strict=True) if name in group_names)
        if choices not in known:
            known[choices] = compute(loader, root, overrides, mode)
        return known[choices]

    patch.setattr(ConfigLoaderImpl, "compute_defaults_list", compute_once)


def remember_kmeans(patch):
    """A tokenizer's rival depends only on the candles, and takes a third of a smoke run."""
    fit, known = tokenizer_module.fit_kmeans, {}

    def fit_once(windows, bits):
        if len(windows) > FEW_WINDOWS:
            return fit(windows, bits)
        values = windows[np.arange(len(windows))].numpy()
        key = hashlib.sha256(values.tobytes()).digest(), values.shape, bits
        if key not in known:
            known[key] = fit(windows, bits)
        return [centres.clone() for centres in known[key]]

    patch.setattr(tokenizer_module, "fit_kmeans", fit_once)
