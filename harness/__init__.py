"""What any experiment needs: files, downloads, run folders, the device, plots. No method lives here."""
