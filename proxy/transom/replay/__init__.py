"""Running conversations through the real engine against a scripted model, to show what Transom does with them."""
