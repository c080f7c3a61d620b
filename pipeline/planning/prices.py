"""Estimates the cost of a job on Google Cloud."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pipeline.core.errors import GlassworkError
from pipeline.planning.machines import Machine

DEFAULT_PRICES_DESCRIPTION = "list prices for us-central1, of June 2026 for Dataflow and September 2026 for storage"
# The client's CPU time for Cloud Storage with TLS and persistent connections, which `benchmarks.buckets` measures on
# loopback. It includes checksums and the kernel's TCP stack, but not authentication or a network card's driver.
_SECONDS_PER_REQUEST = 2.8e-3
_READ_SECONDS_PER_BYTE = 1.6e-9  # excluding the request
_WRITE_SECONDS_PER_BYTE = 1.5e-9 - 0.5e-9  # including requests, less the local write that a stage's time includes


class Prices(BaseModel):
    """Unit prices in US dollars.

    The defaults are from cloud.google.com/dataflow/pricing (batch workers) and cloud.google.com/storage/pricing
    (Standard storage).
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    vcpu_hour: float = Field(default=0.056, ge=0)
    gib_hour: float = Field(default=0.003557, ge=0)
    flexrs_vcpu_hour: float = Field(default=0.0336, ge=0)
    flexrs_gib_hour: float = Field(default=0.0021342, ge=0)
    storage_gib_month: float = Field(default=0.02, ge=0)

    @classmethod
    def from_assignments(cls, assignments: Sequence[str]) -> Prices:
        """Parse the NAME=DOLLARS arguments of `--price`, or raise `GlassworkError` if one is invalid."""
        try:
            return cls.model_validate(dict(assignment.partition("=")[::2] for assignment in assignments))
        except ValidationError as error:
            raise GlassworkError(
                f"--price {error.errors()[0]['loc'][0]}: expected NAME=DOLLARS, such as vcpu_hour=0.07, "
                f"where NAME is one of {', '.join(cls.model_fields)}"
            ) from error


@dataclass(frozen=True)
class CloudCost:
    """Costs in US dollars, assuming that workers are never idle. Fees for disks, shuffle and requests are excluded."""

    core_hours: float  # including the CPU time of transfers and requests
    compute: float
    compute_flexrs: float
    storage_month: float

    @classmethod
    def from_usage(
        cls,
        core_hours: float,
        bytes_read: int,
        bytes_written: int,
        machine: Machine,
        prices: Prices,
        request_count: int = 0,
    ) -> CloudCost:
        """Return the cost of `core_hours` on `machine`, of the transfers, and of storing the output for a month."""
        transfer_seconds = bytes_read * _READ_SECONDS_PER_BYTE + bytes_written * _WRITE_SECONDS_PER_BYTE
        core_hours += (transfer_seconds + request_count * _SECONDS_PER_REQUEST) / 3600
        gib_per_core = machine.memory_gib / machine.core_count
        return cls(
            core_hours,
            compute=core_hours * (prices.vcpu_hour + gib_per_core * prices.gib_hour),
            compute_flexrs=core_hours * (prices.flexrs_vcpu_hour + gib_per_core * prices.flexrs_gib_hour),
            storage_month=bytes_written / 2**30 * prices.storage_gib_month,
        )
