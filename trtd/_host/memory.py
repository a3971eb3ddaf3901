"""Gives back the memory that this process no longer uses."""

import ctypes
import gc


def give_back() -> None:
    """It takes some 20 ms.

    Python looks for old cycles, such as an ended generation, only once they are a quarter of all
    objects. And glibc keeps what each thread has freed, such as the buffer of a file's hash.
    """
    gc.collect()
    ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
