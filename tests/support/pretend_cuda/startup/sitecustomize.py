"""Python runs this at its start. It installs the pretend GPUs as soon as torch has been imported."""

import importlib.util
import sys

import pretend_cuda


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch" or self.is_looking:
            return None
        self.is_looking = True
        spec = importlib.util.find_spec(name)
        self.is_looking, load = False, spec.loader.exec_module

        def load_and_install(module):
            load(module)
            if pretend_cuda.capability():
                pretend_cuda.install()

        spec.loader.exec_module = load_and_install
        return spec

    is_looking = False


sys.meta_path.insert(0, AfterTorch())
