"""The wire format that trainers and simulator servers share."""
