import math

import torch

from tests.decoders import decoder


def test_zero_init_zeroes_the_two_projections_and_changes_nothing_else():
    zeroed = decoder(zero=True)
    for name, weight in decoder().named_parameters():
        expected = weight * 0 if "o_proj" in name or "down_proj" in name else weight
        assert torch.equal(zeroed.get_parameter(name), expected), name


def test_fan_in_scales_the_output_projection_alone():
    scaled = decoder(fan_in=True)
    for name, weight in decoder().named_parameters():
        factor = math.sqrt(64 / weight.shape[1]) if "down_proj" in name else 1
        torch.testing.assert_close(scaled.get_parameter(name), weight * factor)
