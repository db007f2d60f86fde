"""The arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

SourceArgument = Annotated[str, Argument(help="A checkpoint directory, a Hub id, or shards.")]
TpOption = Annotated[int, Option(help="The number of tensor-parallel ranks.")]
ShardsArgument = Annotated[str, Argument(help="A shard directory, a Hub id or a bucket URL.")]
OutputArgument = Annotated[
    str, Argument(help="A new or empty directory or, except for export, a bucket URL.")
]
RevisionOption = Annotated[str | None, Option(help="A Hub branch, tag or commit.")]
VariantOption = Annotated[
    str | None, Option(help="Select weight files such as model.VARIANT.safetensors.")
]
SubfolderOption = Annotated[
    str | None, Option(help="The checkpoint's subdirectory within the source.")
]
TpSelectionOption = Annotated[
    int | None, Option("--tp", help="The TP size to use, if the repository has several.")
]
RepoIdArgument = Annotated[
    str, Argument(help="A Hub repository, as NAMESPACE/NAME, or a bucket URL.")
]
AdapterOption = Annotated[
    str | None, Option(metavar="PATH_OR_ID", help="A PEFT LoRA adapter to merge into the source.")
]
ForceOption = Annotated[bool, Option("--force", help="Replace the shards in OUT.")]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object.")]
DtypeOption = Annotated[str | None, Option(help="Cast to float16, bfloat16 or float32.")]
ModelArgument = Annotated[
    str, Argument(help="Shards or a checkpoint: a directory, a Hub id or a bucket URL.")
]
RankCountOption = Annotated[
    int | None,
    Option("--tp", help="The number of ranks. Default: that of the shards, or 1 for a checkpoint."),
]
KernelInjectOption = Annotated[
    bool | None,
    Option(help="Require or disable the fused kernels. Default: use them if supported."),
]
TrustRemoteCodeOption = Annotated[
    bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")
]
