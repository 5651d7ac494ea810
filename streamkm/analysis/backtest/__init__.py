"""Evaluates the incidents of a replayed file, optionally against a column of labels."""
