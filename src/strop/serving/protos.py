"""The protocol's protobuf messages, built from a table in a pool of their own.

Generated modules register their messages globally, so a second copy, such as tritonclient's, could not be imported.
"""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto

from strop.serving.tensors import DTYPES

SERVICE = "inference.GRPCInferenceService"

_NAMED = "1 name, 2 version"
_CHANGE = "1 repository_name, 2 model_name, 3 parameters {ModelRepositoryParameter}"
_PHASES = "compute_input StatisticDuration", "compute_infer StatisticDuration", "compute_output StatisticDuration"

# Each field is `number name type`. No type means string, *T is repeated, and {T} is a map from strings.
_MESSAGES = {
    "ServerLiveRequest": "",
    "ServerLiveResponse": "1 live bool",
    "ServerReadyRequest": "",
    "ServerReadyResponse": "1 ready bool",
    "ModelReadyRequest": _NAMED,
    "ModelReadyResponse": "1 ready bool",
    "ServerMetadataRequest": "",
    "ServerMetadataResponse": "1 name, 2 version, 3 extensions *string",
    "ModelMetadataRequest": _NAMED,
    "ModelMetadataResponse": "1 name, 2 versions *string, 3 platform, 4 inputs *TensorMetadata, "
    "5 outputs *TensorMetadata, 6 properties {string}",
    "TensorMetadata": "1 name, 2 datatype, 3 shape *int64",
    "ModelInferRequest": "1 model_name, 2 model_version, 3 id, 4 parameters {InferParameter}, 5 inputs *InferTensor, "
    "6 outputs *InferRequestedOutputTensor, 7 raw_input_contents *bytes",
    "ModelInferResponse": "1 model_name, 2 model_version, 3 id, 4 parameters {InferParameter}, "
    "5 outputs *InferTensor, 6 raw_output_contents *bytes",
    "ModelStreamInferResponse": "1 error_message, 2 infer_response ModelInferResponse",
    "InferTensor": "1 name, 2 datatype, 3 shape *int64, 4 parameters {InferParameter}, 5 contents InferTensorContents",
    "InferRequestedOutputTensor": "1 name, 2 parameters {InferParameter}",
    "InferTensorContents": "1 bool_contents *bool, 2 int_contents *int32, 3 int64_contents *int64, "
    "4 uint_contents *uint32, 5 uint64_contents *uint64, 6 fp32_contents *float, 7 fp64_contents *double, "
    "8 bytes_contents *bytes",
    "InferParameter": "1 bool_param bool, 2 int64_param int64, 3 string_param, 4 double_param double, "
    "5 uint64_param uint64",
    "RepositoryIndexRequest": "1 repository_name, 2 ready bool",
    "RepositoryIndexResponse": "1 models *ModelIndex",
    "ModelIndex": "1 name, 2 version, 3 state, 4 reason",
    "RepositoryModelLoadRequest": _CHANGE,
    "RepositoryModelLoadResponse": "",
    "RepositoryModelUnloadRequest": _CHANGE,
    "RepositoryModelUnloadResponse": "",
    "ModelRepositoryParameter": "1 bool_param bool, 2 int64_param int64, 3 string_param, 4 bytes_param bytes",
    "ModelConfigRequest": _NAMED,
    "ModelConfigResponse": "1 config ModelConfig",
    "ModelConfig": "1 name, 2 platform, 4 max_batch_size int32, 5 input *ModelInput, 6 output *ModelOutput, 17 backend",
    "ModelInput": "1 name, 2 data_type DataType, 4 dims *int64",
    "ModelOutput": "1 name, 2 data_type DataType, 3 dims *int64",
    "ModelStatisticsRequest": _NAMED,
    "ModelStatisticsResponse": "1 model_stats *ModelStatistics",
    "ModelStatistics": "1 name, 2 version, 3 last_inference uint64, 4 inference_count uint64, "
    "5 execution_count uint64, 6 inference_stats InferStatistics, 7 batch_stats *InferBatchStatistics",
    "InferStatistics": "1 success StatisticDuration, 2 fail StatisticDuration, 3 queue StatisticDuration, "
    "4 {}, 5 {}, 6 {}".format(*_PHASES),
    "InferBatchStatistics": "1 batch_size uint64, 2 {}, 3 {}, 4 {}".format(*_PHASES),
    "StatisticDuration": "1 count uint64, 2 ns uint64",
}


def _add_fields(message: DescriptorProto, fields: str) -> None:
    one_of = message.name.endswith("Parameter")
    if one_of:
        message.oneof_decl.add(name="parameter_choice")
    for each in filter(None, fields.split(", ")):
        number, name, kind = (*each.split(), "string")[:3]
        field = message.field.add(name=name, number=int(number), oneof_index=0 if one_of else None)
        field.label = FieldDescriptorProto.LABEL_REPEATED if kind[0] in "*{" else FieldDescriptorProto.LABEL_OPTIONAL
        if kind[0] == "{":
            entry = message.nested_type.add(name=f"{name.title()}Entry", options={"map_entry": True})
            _add_fields(entry, f"1 key, 2 value {kind[1:-1]}")
            kind = f"{message.name}.{entry.name}"
        if (kind := kind.lstrip("*")).islower():
            field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type = FieldDescriptorProto.TYPE_ENUM if kind == "DataType" else FieldDescriptorProto.TYPE_MESSAGE
            field.type_name = f".inference.{kind}"


def _build() -> dict[str, Any]:
    file = FileDescriptorProto(name="inference.proto", package="inference", syntax="proto3")
    datatypes = file.enum_type.add(name="DataType")
    for number, name in enumerate(["INVALID", *DTYPES]):
        datatypes.value.add(name=f"TYPE_{name.replace('BYTES', 'STRING')}", number=number)
    for name, fields in _MESSAGES.items():
        _add_fields(file.message_type.add(name=name), fields)
    described = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString()).message_types_by_name
    return {name: message_factory.GetMessageClass(described[name]) for name in _MESSAGES}


MESSAGES = _build()


def plain(parameters: Any) -> dict[str, Any]:
    """A map of parameters as a dict of Python's values."""
    return {key: value for key in parameters for _, value in parameters[key].ListFields()}


def wrapped(parameters: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    kinds = {bool: "bool_param", int: "int64_param", str: "string_param", float: "double_param", bytes: "bytes_param"}
    return {key: {kinds[type(value)]: value} for key, value in parameters.items()}
