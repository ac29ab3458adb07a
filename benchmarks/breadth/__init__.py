"""Every public function, through each interface, beside the line that its user would write."""
