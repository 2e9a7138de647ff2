"""A reply that says no."""

from pydantic import ValidationError

from randori.base.errors import brief
from randori.base.types import State


class RequestError(Exception):
    """Nothing has changed. `field` is the part of the request that was at fault."""

    def __init__(self, status: int, field: str, why: str) -> None:
        super().__init__(f"`{field}`: {why}")
        self.status, self.field = status, field

    @classmethod
    def of(cls, error: ValidationError, field: str = "") -> "RequestError":
        """For the first problem that a validator found in `field`, or else in a whole body."""
        problem = error.errors(include_url=False, include_input=False)[0]
        path = [field, *problem["loc"]] if field else list(problem["loc"]) or ["body"]
        place = str(path[0])[:100] + "".join(f"[{brief(key)}]" for key in path[1:])
        why = problem["msg"].replace(" after validation", "").replace("Input should", "it must")
        why = why.replace("keyword argument", "field")
        refusal = cls(422, place, f"{why[0].lower()}{why[1:]}.")
        refusal.field = str(path[0])[:100]
        return refusal

    def body(self) -> State:
        """As it is sent."""
        return {"detail": str(self), "field": self.field}
