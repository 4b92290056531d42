"""`lesion prune`: remove the heads that matter least, given those already gone."""
