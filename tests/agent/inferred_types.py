"""What a type checker must infer. It is checked, and never run."""

from typing import Annotated, Any, Literal, assert_type

from pydantic import BaseModel

import duly


class User(BaseModel):
    name: str


class Shop(BaseModel):
    city: str


assert_type(duly.extract(User, ""), User)
assert_type(duly.extract(list[User], ""), list[User])
assert_type(duly.extract(User | None, ""), User | None)
assert_type(duly.extract(User | Shop, ""), User | Shop)
assert_type(duly.extract(Literal["a", "b"], ""), Literal["a", "b"])
assert_type(duly.extract(Annotated[int, "x"], ""), int)
assert_type(duly.extract({"type": "object"}, ""), Any)
assert_type(duly.extract(User, "", details=True).value, User)
assert_type(duly.Agent().run("").output, str | None)
assert_type(duly.Agent(output=User).run("").output, User | None)
assert_type(duly.Agent(output=User | Shop).run("").output, User | Shop | None)


async def main() -> None:
    assert_type(await duly.aextract(User, ""), User)
