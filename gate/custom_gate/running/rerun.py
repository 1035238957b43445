"""`--since`: selects what failed the gate in an earlier run."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from custom_gate import results
from custom_gate.files import UsageError
from custom_gate.results import Key, Result, Run, idle_suites
from custom_gate.running.options import Listing, Options
from custom_gate.upstream_files import PREFIX


class Rerun(NamedTuple):
    path: Path
    earlier: Run

    @staticmethod
    def load(path: Path, of_upstream: bool) -> "Rerun":
        earlier = results.load(path)
        if any(result.suite.startswith(PREFIX) != of_upstream for result in earlier.results):
            raise UsageError(
                f"{path} comes from `custom-gate {'run' if of_upstream else 'upstream'}`"
            )
        return Rerun(path, earlier)

    @property
    def passed(self) -> list[Result]:
        failed = self._failed()
        return [result for result in self.earlier.results if result.key not in failed]

    def _failed(self) -> set[Key]:
        """With every unit of a suite that verified nothing."""
        problems = self.earlier.problems
        return {
            result.key
            for result in self.earlier.results
            if result.problem or any(problem in problems for problem in idle_suites([result]))
        }

    def narrowed(self, options: Options) -> Options:
        """Listing a suite is slow. A run-wide problem, though, may come from any that ran."""
        failed = (
            [result.key for result in self.earlier.results]
            if self.earlier.problems
            else self._failed()
        )
        return replace(options, suites=options.suites or sorted({key.suite for key in failed}))

    def select(self, options: Options, listings: list[Listing]) -> list[Listing]:
        failed = self._failed()
        suites = {listing.key.suite for listing in listings}
        wanted = {key for key in failed if key.suite in suites}
        if lost := sorted(wanted - {listing.key for listing in listings}):
            raise UsageError(f"{lost[0]} failed in {self.path}, but no longer exists")
        if not failed:
            print(f"No op failed in {self.path}, so none is run.")
            return []
        # Whatever selected them then, they are selected now.
        again = [
            listing._replace(by_default=True, in_ci=True)
            for listing in listings
            if listing.key in failed
        ]
        return replace(options, suites=[]).select(again)
