"""What troupe.tune is made of. Start reading at search.py."""
