"""The rules of docs/architecture.md, checked on the source."""

import ast
import graphlib
import importlib.util

import lightning_hpu
from tests.processes import ROOT
from tests.test_public_api import PUBLIC

# From the bottom. The modules that only re-export stand with what they export.
LAYERS = [
    {"_core", "data", "config"},
    {"diagnostics"},
    {"fabric", "lightning_fabric"},
    {"pytorch", "callbacks", "pytorch_lightning"},
    {"utilities", "_adapters"},
    {"_check", "_selftest"},
    {"_tune"},
    {"_command"},
    {"_entry"},
]
LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
FOR_PRIVATE_NAMES = ("bridge.py", "connector.py", "_lightning.py", "_internals.py", "_internals")  # how they end
# Python's own, which are documented in spite of the underscore.
PUBLIC_IN_PYTHON = {"_asdict", "_make", "_exit", "_getframe", "_current_frames"}


class Source:
    def __init__(self, path):
        self.path, self.tree = path, ast.parse(path.read_text())
        parts = path.relative_to(ROOT).with_suffix("").parts
        self.top, self.part = parts[:2]
        parts = ("lightning_hpu_recipes", *parts[1:]) if self.top == "recipes" else parts
        self.package = ".".join(parts[:-1])
        self.name = ".".join(parts).removesuffix(".__init__")

    def imports(self):
        """Each as a full dotted name."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), self.package)
                yield from (f"{module}.{alias.name}" for alias in node.names)

    def imports_of(self, *packages):
        return [name for name in self.imports() if name.partition(".")[0] in packages]


SOURCES = [Source(path) for top in ("lightning_hpu", "recipes") for path in sorted((ROOT / top).rglob("*.py"))]
EMULATOR = [source for source in SOURCES if source.part == "emulator"]
RECIPES = [source for source in SOURCES if source.top == "recipes"]
PLUGIN = [source for source in SOURCES if source not in EMULATOR + RECIPES]


def level(part):
    return next(number for number, layer in enumerate(LAYERS) if part in layer)


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_imports_go_only_downwards():
    for source in PLUGIN:
        assert not source.imports_of("lightning_hpu_recipes", "recipes"), source.path
        for name in source.imports_of("lightning_hpu") if source.part != "__init__" else ():
            target = [*name.split("."), ""][1]
            if target in ("", "__version__", *lightning_hpu.__all__):  # the package itself stands above the adapters
                assert level(source.part) > level("utilities"), (source.path, name)
            elif target != "emulator":
                assert level(target) <= level(source.part), (source.path, name)


def test_the_lower_layers_take_only_exceptions_and_utilities_from_lightning():
    for source in PLUGIN:
        if source.part in ("_core", "diagnostics"):
            assert all(name.startswith("lightning.fabric.utilities.") for name in source.imports_of(*LIGHTNING)), (
                source.path
            )
        if source.part == "data":
            assert not source.imports_of(*LIGHTNING), source.path


def test_an_adapter_can_be_imported_for_either_lightning():
    for source in PLUGIN:
        if source.part in ("pytorch", "fabric") and source.path.name != "_lightning.py":
            assert not source.imports_of(*LIGHTNING), source.path
            absolute = [
                node.module for node in ast.walk(source.tree) if isinstance(node, ast.ImportFrom) and not node.level
            ]
            adapters = tuple(f"lightning_hpu.{name}" for name in ("pytorch", "fabric", "callbacks"))
            assert not [module for module in absolute if module.startswith(adapters)], source.path


def test_the_emulator_stands_apart():
    for source in EMULATOR:
        assert all(name.startswith("lightning_hpu.emulator") for name in source.imports_of("lightning_hpu")), (
            source.path
        )
    users = {source.path for source in PLUGIN if any(".emulator" in name for name in source.imports())}
    # They start it, or label a result.
    assert {path for path in users if path.parent.name not in ("_check", "_command", "_selftest")} == {
        ROOT / "lightning_hpu/__init__.py",
        ROOT / "lightning_hpu/pytorch/callbacks/check.py",
    }


def test_only_the_self_test_imports_the_vendor_past_the_bridge():
    assert {source.part for source in PLUGIN + RECIPES if source.imports_of("habana_frameworks")} <= {"_selftest"}


def test_recipes_use_only_public_names():
    public = {f"{module}.{name}" for module, names in PUBLIC.items() for name in names}
    public |= {"lightning_hpu", "lightning_hpu.__version__", "lightning_hpu.emulator"}
    for source in RECIPES:
        assert set(source.imports_of("lightning_hpu")) <= public, source.path


def test_private_names_stay_in_the_files_named_for_them():
    """An object may use its own, and so may a class in the same file."""
    found = []
    for source in PLUGIN + RECIPES:
        if any(name.endswith(FOR_PRIVATE_NAMES) for name in (source.path.name, source.path.parent.name)):
            continue
        nodes = list(ast.walk(source.tree))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)]
        own = {node.attr for node in attributes if ast.unparse(node.value) in ("self", "cls", "super()")}
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        used = [node.attr for node in attributes]
        for node in nodes:
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
                used += [name.value for name in node.args[1:2] if isinstance(name, ast.Constant)]
        found += [(source.path, name) for name in used if is_private(name) and name not in own | PUBLIC_IN_PYTHON]
        found += [
            (source.path, name)
            for name in source.imports_of("torch", *LIGHTNING)
            if any(map(is_private, name.split(".")))
        ]
    assert not found


def test_a_class_line_shows_all_that_it_inherits():
    borrowed = [
        (source.path, ast.unparse(line))
        for source in PLUGIN + RECIPES
        for node in ast.walk(source.tree)
        if isinstance(node, ast.ClassDef)
        for line in node.body
        if isinstance(line, ast.Assign | ast.AnnAssign) and isinstance(line.value, ast.Attribute)
        if ast.unparse(line.value.value)[0].isupper()
    ]
    assert not borrowed


def test_no_imports_form_a_cycle():
    """Also not those within functions, or by `import_module`. A module may lean on its package being loaded."""
    modules = {source.name: source for source in SOURCES}
    graph = {}
    for name, source in modules.items():
        targets = {target if target in modules else target.rpartition(".")[0] for target in source.imports()}
        calls = [node for node in ast.walk(source.tree) if isinstance(node, ast.Call) and node.args]
        targets |= {getattr(call.args[0], "value", "") for call in calls if "import_module" in ast.unparse(call.func)}
        graph[name] = (targets & modules.keys()) - {name}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)
