"""The parts of `benchmarks.features`. Each public function yields `Result`s."""
