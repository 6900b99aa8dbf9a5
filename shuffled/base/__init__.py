"""What every other package needs: errors, deadlines, task ownership and checks of arguments."""
