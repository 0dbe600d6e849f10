"""Accelerate takes the name of a backend only from a fixed list, and the Hugging Face Trainer goes through that."""


def install() -> None:
    """Adds "fuse8" to it, for the Trainer's `torch_compile_backend` and Accelerate's `dynamo_backend`."""
    from accelerate.utils import DynamoBackend

    member = str.__new__(DynamoBackend, "FUSE8")
    member._name_ = member._value_ = "FUSE8"
    DynamoBackend._value2member_map_.setdefault("FUSE8", member)
