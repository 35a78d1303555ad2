"""What a sweep file may say under `executor:`."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, StringConstraints

VariableName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Config(BaseModel):
    """Keys are written with dashes; underscores work too."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=lambda name: name.replace("_", "-"),
        populate_by_name=True,
        coerce_numbers_to_str=True,
    )

    max_jobs: PositiveInt | None = None  # trials in flight
    env: dict[VariableName, str] = Field({}, repr=False)  # the values may be secrets


class LocalConfig(Config):
    kind: Literal["local"] = "local"
    port: int | None = Field(None, ge=1, le=65535)  # by default a free one for each trial


class SlurmConfig(Config):
    kind: Literal["slurm"] = "slurm"


class SageMakerConfig(Config):
    kind: Literal["sagemaker"] = "sagemaker"


class AzureMLConfig(Config):
    kind: Literal["azureml"] = "azureml"


ExecutorConfig = Annotated[
    LocalConfig | SlurmConfig | SageMakerConfig | AzureMLConfig, Field(discriminator="kind")
]
