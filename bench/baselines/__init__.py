"""What Stayline is measured against. Each module is a server, with the caller that speaks to it."""
