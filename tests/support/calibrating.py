"""Calibration on a short text, with a token for each character."""

import torch

import torch_metalq as mq

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs away! " * 4


class Letters:
    """A token for each character."""

    bos_token_id = None

    def encode(self, text, **_):
        return list(text.encode())


def calibrate(model, **settings):
    return mq.calibrate(model, Letters(), TEXT, **{"windows": 2, "window_tokens": 64} | settings)


def windows_of(model):
    return torch.tensor(list(TEXT.encode()[:128]), device=model.device).view(2, 64)
