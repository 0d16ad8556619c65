"""The tests that ship with numba-cuda and that lean on the driver more than on the compiler."""

import functools
import importlib.util
import sys
import unittest
from unittest import mock

from cases.numba_support import cuda
from suites.worker import work_through

# Left out: modules that use managed memory, start processes or fault the device on purpose.
MODULES = {
    "cudadrv": """array_attr context_stack cuda_array_slicing cuda_auto_context cuda_devicerecord
        cuda_driver cuda_ndarray emm_plugins events host_alloc inline_ptx module_callbacks pinned
        profiler select_device streams""",
    "cudapy": "constmem cooperative_groups forall globals localmem sm_creation stream_api sync",
}
# Imported for a few tests only. Those fail on both sides where the package is missing.
OPTIONAL = {"cffi": [], "filecheck": ["finput", "matcher", "options", "parser"]}


def stand_in_for_missing_packages():
    for package, modules in OPTIONAL.items():
        if importlib.util.find_spec(package) is None:
            for name in package, *(f"{package}.{module}" for module in modules):
                sys.modules[name] = mock.MagicMock()


def flatten(suite):
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]


def run_case(test):
    result = unittest.TestResult()
    unittest.TestSuite([test]).run(result)
    for _, trace in result.errors + result.failures:
        print(trace, file=sys.stderr)
        raise AssertionError(trace.strip()[-200:])
    for _, reason in result.skipped:
        raise unittest.SkipTest(reason)
    return {"digest": None}


def numba_tests(index, count, finished_file):
    # numba uses cffi if it can import it, so the stand-ins come after numba has looked.
    importlib.import_module("numba.cuda.tests.support")
    stand_in_for_missing_packages()
    names = [
        f"numba.cuda.tests.{folder}.test_{module}"
        for folder, modules in MODULES.items()
        for module in modules.split()
    ]
    tests = flatten(unittest.defaultTestLoader.loadTestsFromNames(names[int(index) :: int(count)]))
    cases = {
        test.id().removeprefix("numba.cuda.tests."): functools.partial(run_case, test)
        for test in tests
    }
    cuda.synchronize()
    return work_through(cases, finished_file, cuda.synchronize)
