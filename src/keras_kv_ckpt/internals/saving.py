"""Keras's own files."""

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

import keras
from keras.src.saving import saving_lib

from keras_kv_ckpt.table.interrupts import uninterrupted


def serialize_shared(shared: Any) -> dict[str, Any]:
    """A config from which `load_model` makes one object, however many layers have it in theirs."""
    return {**keras.saving.serialize_keras_object(shared), "shared_object_id": id(shared)}


def open_archived_weights_with(open_member: Callable[..., Any], applies: Callable[[Any], bool]) -> None:
    """Has Keras open the weights in a `.keras` file as `open_member(archive, name)`, for some models."""
    store_class, chosen = saving_lib.H5IOStore, threading.local()
    stock_fits, stock_load = saving_lib.is_memory_sufficient, saving_lib.load_weights_only
    stock_open, stock_close = store_class._get_h5_file, store_class.close

    def fits(model: Any) -> Any:
        chosen.applies = applies(model)
        if chosen.applies:  # either answer leads to a copy, but an error to a store on the archive itself
            raise OSError("The weights of this model are not to be copied")
        return stock_fits(model)

    def load_weights(model: Any, *args: Any, **kwargs: Any) -> Any:
        chosen.applies = applies(model)
        return stock_load(model, *args, **kwargs)

    def open_file(store: Any, name: Any, mode: str | None = None) -> Any:
        if not vars(chosen).pop("applies", False) or store.archive is None:
            return stock_open(store, name, mode)
        with contextlib.ExitStack() as stack:
            member = stack.enter_context(open_member(store.archive, str(name)))
            file = saving_lib.h5py.File(member, store.mode)
            stack.callback(uninterrupted()(file.close))  # h5py would turn a Ctrl-C into another error
            store.opened_in_archive = stack.pop_all()
        return file

    def close(store: Any) -> None:
        if not hasattr(store, "opened_in_archive"):
            stock_close(store)
        elif store.archive is None:  # how Keras tells a store that saving has failed
            store.opened_in_archive.__exit__(*sys.exc_info())
        else:
            store.opened_in_archive.close()

    saving_lib.is_memory_sufficient, saving_lib.load_weights_only = fits, load_weights
    store_class._get_h5_file, store_class.close = open_file, close
