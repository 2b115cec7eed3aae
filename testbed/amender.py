"""Changes a module just after it is imported, so that no installed file has to be."""

import importlib.abc
import importlib.machinery


class Amender(importlib.abc.MetaPathFinder):
    def __init__(self, amendments):
        self._amendments = amendments  # by a module's name, a function of the module

    def find_spec(self, name, path=None, target=None):
        spec = name in self._amendments and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def execute_and_amend(module):
            execute(module)
            self._amendments[name](module)

        spec.loader.exec_module = execute_and_amend
        return spec
