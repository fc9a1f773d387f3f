"""Book a flight and a hotel, both or neither. When the hotel is full, the flight is cancelled again.

Run `python examples/trip.py`. The model is scripted, unless DULY_MODEL names a real one.
"""

import os
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from pydantic import BaseModel

import duly
from duly.testing import ScriptedModel

City = Literal["Oslo", "Bergen"]

# These stand in for an airline and a hotel chain. Both file a booking under the caller's idempotency key.
flights: dict[str, str] = {}
rooms: dict[str, str] = {}


class Trip(BaseModel):
    city: City
    day: date


class Ticket(BaseModel):
    reference: str


@duly.write(scopes="travel", resource="flights:{city}", timeout=10, dedupes=3600)
def book_flight(city: City, day: date, ctx: duly.Context) -> Ticket:
    """Book a seat on a flight to a city. Not for changing a booking."""
    flights[ctx.key] = city
    return Ticket(reference=ctx.key)


@book_flight.compensate
def cancel_flight(result: Ticket):
    flights.pop(result.reference, None)


@duly.write(scopes="travel", resource="rooms:{city}", timeout=10, dedupes=3600)
def book_hotel(city: City, day: date, ctx: duly.Context) -> None:
    """Book a room for one night. Not for changing a booking."""
    if city == "Oslo":
        raise duly.Fail("hotel_full", "No rooms are left.")
    rooms[ctx.key] = city


SCRIPT = ['{"city": "Oslo", "day": "2027-05-17"}', '{"city": "Bergen", "day": "2027-05-17"}']
model = os.environ.get("DULY_MODEL") or ScriptedModel(SCRIPT)

directory = TemporaryDirectory()  # a real program keeps its ledger
runtime = duly.Runtime([book_flight, book_hotel], ledger=Path(directory.name, "ledger.db"))
alice = duly.Principal("alice", scopes={"travel"})


def book(prompt, request):
    print("Traveller:", prompt)
    trip = duly.extract(Trip, prompt, model=model)
    calls = [duly.Proposal(action, trip.model_dump()) for action in ("book_flight", "book_hotel")]
    for outcome in runtime.execute_all(calls, request=request, principal=alice, atomic=True):
        print(f"  {outcome.action}: {outcome.status}", *(f"({error.code})" for error in outcome.errors))


def main():
    book("A night in Oslo on 17 May 2027, please.", request="trip-1")
    book("Then a night in Bergen on 17 May 2027.", request="trip-2")
    print("Flights held:", *flights.values())
    print("Rooms held:", *rooms.values())


if __name__ == "__main__":
    print("Model:", os.environ.get("DULY_MODEL") or "scripted (set DULY_MODEL for a real one)")
    with directory, runtime:
        main()
