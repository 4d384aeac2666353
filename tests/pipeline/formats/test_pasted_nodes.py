"""Real TensorFlow nodes' attrs, straight from MessageToDict."""

import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict

from tests.support.features import exact
from tests.support.records import write_ids, write_records


def pasted(tf, graph, op, spelling):
    """A node's attrs and constant inputs, as MessageToDict spells them."""
    [operation] = [each for each in graph.get_operations() if each.type == op]
    [node] = [n for n in graph.as_graph_def(add_shapes=True).node if n.name == operation.name]
    options = MessageToDict(node, **spelling)["attr"]
    assert "_output_shapes" in options

    def constant(source):  # a default reaches the node through a Reshape to its own shape
        source = source.inputs[0].op if source.type == "Reshape" else source
        return source.node_def.attr["value"].tensor

    inputs = list(operation.inputs)
    for argument in operation.op_def.input_arg:
        count = len(node.attr[argument.type_list_attr].list.type) if argument.type_list_attr else 1
        given, inputs = inputs[:count], inputs[count:]
        if argument.name != "serialized":
            tensors = [MessageToDict(constant(each.op), **spelling) for each in given]
            listed = {"list": {"tensor": tensors}}
            options[argument.name] = listed if argument.type_list_attr else {"tensor": tensors[0]}
    return options


SPELLINGS = pytest.mark.parametrize(
    "spelling",
    [
        {},
        {"preserving_proto_field_name": True},
        {"use_integers_for_enums": True},
        {"always_print_fields_with_no_presence": True},
    ],
    ids=["camel", "snake", "enum_numbers", "every_field"],
)


@SPELLINGS
@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_a_record_input_nodes_attrs_start_a_stream(tf, server, folder, compression, spelling):
    write_ids(folder, [20] * 10, compression)
    given = {
        "file_pattern": f"{folder}/part-*",
        "batch_size": 25,
        "compression_type": compression,
        "file_buffer_size": 30,
        "file_parallelism": 2,
        "file_random_seed": -5,
        "file_shuffle_shift_ratio": 0.7,
    }
    with tf.Graph().as_default() as graph:
        tf.raw_ops.RecordInput(**given)
    attrs = pasted(tf, graph, "RecordInput", spelling)
    assert attrs["file_random_seed"] == {"i": "-5"}
    ids = server.ids(**attrs)
    assert ids == server.ids(**given) and sorted(ids) == list(range(200)) != ids


@SPELLINGS
@pytest.mark.parametrize("op", ["ParseExampleV2", "ParseSequenceExampleV2"])
@pytest.mark.filterwarnings("ignore:absent_feature")
def test_a_parse_nodes_attrs_parse_and_stream(tf, client, folder, op, spelling):
    io = tf.io
    context = {
        "label": io.FixedLenFeature([], tf.int64),
        "box": io.FixedLenFeature([2, 2], tf.float32, [[0, 1], [2, 3.5]]),
        "größe": io.FixedLenFeature([2], tf.string, ["a", b"\xff"]),
        "tags": io.VarLenFeature(tf.string),
        "ids": io.RaggedFeature(tf.int64),
    }
    lists = {
        "frames": io.FixedLenSequenceFeature([2], tf.float32, allow_missing=True),
        "words": io.RaggedFeature(tf.string),
    }

    def record(index):
        message = tf.train.SequenceExample()
        message.context.feature["label"].int64_list.value.append(index)
        message.context.feature["ids"].int64_list.value.extend(range(index))
        message.context.feature["tags"].bytes_list.value.extend([b"\xff", b"tag"][: index % 3])
        for _ in range(index % 4):
            steps = message.feature_lists.feature_list
            steps["frames"].feature.add().float_list.value.extend([index, 0.1])
            steps["words"].feature.add().bytes_list.value.extend([b"word"] * index)
        return message.SerializeToString()

    def parse(serialized):
        if op == "ParseExampleV2":
            return io.parse_example(serialized, context)
        parsed, steps, lengths = io.parse_sequence_example(serialized, context, lists)
        return (
            parsed | steps | {"frames": {"values": steps["frames"], "lengths": lengths["frames"]}}
        )

    batch = list(map(record, range(6)))
    graph = tf.function(parse).get_concrete_function(tf.TensorSpec([None], tf.string)).graph
    attrs = pasted(tf, graph, op, spelling)

    write_records(folder / "part", batch)
    func = {"func": {"name": op, "attr": attrs}}
    [streamed] = client.stream(folder.name, parse=func, shuffle=False, num_epochs=1)
    assert exact(dict(streamed)) == exact(parse(batch))
    outputs = client.parse(batch, op=op, **attrs)
    dense = outputs["dense_values" if op == "ParseExampleV2" else "context_dense_values"]
    assert exact(dense) == exact([streamed[key] for key in ("box", "größe", "label")])


@SPELLINGS
def test_a_shuffle_nodes_attrs_and_value(tf, server, spelling):
    rows = np.arange(20, dtype=np.float16).reshape(10, 2)
    with tf.Graph().as_default() as graph:
        tf.raw_ops.RandomShuffle(value=rows, seed=7, seed2=9)
    options = pasted(tf, graph, "RandomShuffle", spelling)
    body = {"value": options.pop("value"), "options": options}
    output = server.http.post("/v1/shuffle", json=body).json()["output"]
    assert output["dtype"] == "DT_HALF"
    assert output["values"] == rows[[1, 9, 8, 2, 0, 7, 3, 6, 4, 5]].tolist()
