"""Written in the manner of PyTorch's device-generic files, for test_upstream.py to run."""

import os
import signal
import unittest

import torch
from torch.testing._internal import common_device_type as generic
from torch.testing._internal.common_utils import TestCase


class TestMadeUp(TestCase):
    @generic.dtypes(torch.float32, torch.float8_e4m3fn)
    def test_sound(self, device, dtype):
        self.assertEqual(torch.zeros(2, device=device, dtype=dtype).device, torch.device(device))

    @generic.dtypes((torch.int8, torch.int64))
    def test_pair(self, device, dtypes):
        self.assertEqual(torch.ones(2, device=device, dtype=dtypes[0]).sum().dtype, dtypes[1])

    def test_hosted(self, device):
        x = torch.eye(2, device=device)
        self.assertEqual(torch._compute_linear_combination(x, x).sum().item(), 2)

    def test_wrong(self, device):
        self.assertEqual(self.device_type, "cpu")

    def test_wrong_subtest(self, device):
        for place in ("cpu", device):
            with self.subTest(place):
                self.assertTrue(torch.ones(1, device=place).is_cpu)

    def test_wrong_everywhere(self, device):
        self.assertEqual(torch.ones(1, device=device).item(), 2)

    def test_unknown_on_the_cpu(self, device):
        if device == "cpu":
            raise unittest.SkipTest("never there")
        raise NotImplementedError("no")

    @generic.onlyCPU
    def test_for_the_cpu(self, device):
        self.assertEqual(device, "cpu")

    @generic.onlyCUDA
    def test_for_cuda(self, device):
        for tensor in (
            torch.ones(1).cuda(),
            torch.ones(1, device="cuda"),
            torch.ones(1).to("cuda:0"),
        ):
            self.assertEqual((tensor.device, tensor.is_cuda), (torch.device(device), True))

    @generic.onlyCUDA
    @generic.largeTensorTest("9999GB", "cuda")
    def test_huge(self, device):
        self.fail("no machine holds this")

    def test_zz_killed(self, device):
        os.kill(os.getpid(), signal.SIGKILL)


generic.instantiate_device_type_tests(TestMadeUp, globals())
