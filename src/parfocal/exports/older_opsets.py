"""Writing a graph at an opset below the exporter's own, for runtimes that know no later one."""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper

from parfocal.core.errors import BadInputError

OLDEST_OPSET = 11
_WITHOUT_EFFECT = {("Reshape", "allowzero"), ("Split", "num_outputs")}
"""No size is zero, and a split without sizes is even."""


def lower_opset(model: onnx.ModelProto, opset: int) -> None:
    """In place. Most later versions of an operator only turned an attribute into an input, or added an option."""
    graph, entry = model.graph, next(entry for entry in model.opset_import if not entry.domain)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    nodes = [new for node in graph.node for new in _without_shape_slices(node, graph, opset)]
    nodes = [new for node in nodes for new in _in_older_words(node, constants, graph, opset)]
    for node in nodes:
        if not defs.has(node.op_type, opset) or not _lower(node, constants, entry.version, opset):
            raise BadInputError(
                f"This network cannot be written at opset {opset}, which lacks its kind of {node.op_type}. "
                f"Use --opset {defs.get_schema(node.op_type, entry.version).since_version} or later."
            )
    used = {name for node in nodes for name in node.input}
    kept = [tensor for tensor in graph.initializer if tensor.name in used]
    for field, values in ((graph.node, nodes), (graph.initializer, kept)):
        del field[:]
        field.extend(values)
    entry.version = opset
    model.ir_version = helper.find_min_ir_version_for([entry])


def _lower(node: onnx.NodeProto, constants: dict[str, onnx.TensorProto], newer: int, older: int) -> bool:
    new, old = (defs.get_schema(node.op_type, version) for version in (newer, older))
    for attribute in [attribute for attribute in node.attribute if attribute.name not in old.attributes]:
        default = new.attributes[attribute.name].default_value
        is_default = default.type and helper.get_attribute_value(default) == helper.get_attribute_value(attribute)
        if not is_default and (node.op_type, attribute.name) not in _WITHOUT_EFFECT:
            return False
        node.attribute.remove(attribute)
    while len(node.input) > old.max_input:
        role, name = new.inputs[len(node.input) - 1].name, node.input.pop()
        if name and (role not in old.attributes or name not in constants):
            return False
        if name:
            node.attribute.append(helper.make_attribute(role, numpy_helper.to_array(constants[name]).ravel().tolist()))
    return True


def _without_shape_slices(node: onnx.NodeProto, graph: onnx.GraphProto, opset: int) -> Iterator[onnx.NodeProto]:
    if node.op_type != "Shape" or not node.attribute or "start" in defs.get_schema("Shape", opset).attributes:
        yield node
        return
    bounds = {"start": 0, "end": 2**31} | {attribute.name: attribute.i for attribute in node.attribute}
    names = [f"{node.output[0]}_{part}" for part in ("whole", *bounds)]
    graph.initializer.extend(
        numpy_helper.from_array(np.array([bound], np.int64), name)
        for name, bound in zip(names[1:], bounds.values(), strict=True)
    )
    yield helper.make_node("Shape", node.input, names[:1])
    yield helper.make_node("Slice", names, node.output)


def _in_older_words(
    node: onnx.NodeProto, constants: dict[str, onnx.TensorProto], graph: onnx.GraphProto, opset: int
) -> Iterator[onnx.NodeProto]:
    """Hard swish came with opset 14, and clipping integers with 12."""
    (source, *others), result = node.input or [""], node.output[0]
    if node.op_type == "HardSwish" and not defs.has("HardSwish", opset):
        yield helper.make_node("HardSigmoid", [source], [f"{result}_gate"], alpha=1 / 6, beta=0.5)
        yield helper.make_node("Mul", [source, f"{result}_gate"], [result])
    elif (
        node.op_type == "Clip"
        and opset < 12
        and (bounds := [constants[name] for name in others if name in constants])
        and bounds[0].data_type != onnx.TensorProto.FLOAT
    ):
        names = [f"{result}_{part}" for part in ("float", "low", "high", "clipped")]
        graph.initializer.extend(
            numpy_helper.from_array(numpy_helper.to_array(bound).astype(np.float32), name)
            for bound, name in zip(bounds, names[1:3], strict=True)
        )
        yield helper.make_node("Cast", [source], names[:1], to=onnx.TensorProto.FLOAT)
        yield helper.make_node("Clip", names[:3], names[3:])
        yield helper.make_node("Cast", names[3:], [result], to=bounds[0].data_type)
    else:
        yield node
